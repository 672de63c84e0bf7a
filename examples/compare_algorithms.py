"""Compares FedAvg, FedProx, FedAdam and SCAFFOLD on Fashion-MNIST, over clients with skewed labels.

    python examples/compare_algorithms.py                  # Keras downloads the data
    python examples/compare_algorithms.py --data FOLDER    # or name a folder with the idx .gz files

It plots accuracy against rounds, its spread over the clients, and accuracy against epsilon. It
needs matplotlib and the extra `privacy`. The data is by H. Xiao, K. Rasul and R. Vollgraf (2017).
"""

import argparse
import pathlib

import keras
import numpy as np
from matplotlib.figure import Figure

import fedcore as tff
from fashion_mnist import load, model_fn

algorithms, optimizers = tff.learning.algorithms, tff.learning.optimizers
datasets = tff.simulation.datasets

STYLES = {"FedAvg": "-", "FedProx": "--", "FedAdam": "-", "SCAFFOLD": "-"}
CLIENTS, COHORT, CLIENT_RATE = 100, 10, 0.05
# Noise hides one client only among many, so the private runs have more clients, and smaller ones.
PRIVATE_ROWS_A_CLIENT, PRIVATE_SAMPLING, CLIP = 20, 0.05, 0.3
EPSILONS, DELTA = (0.5, 1, 2, 4, 8), 1e-5


def build(name: str, aggregator=None):
    keras.utils.set_random_seed(0)  # All start from the same weights.
    sgd = optimizers.build_sgdm(CLIENT_RATE)
    if name == "SCAFFOLD":
        return algorithms.build_scaffold(model_fn, CLIENT_RATE, CLIENTS)
    if name == "FedProx":
        return algorithms.build_unweighted_fed_prox(model_fn, 0.1, sgd, model_aggregator=aggregator)
    server = optimizers.build_adam(0.01, beta_2=0.99, epsilon=1e-3) if name == "FedAdam" else None
    return algorithms.build_unweighted_fed_avg(model_fn, sgd, server, model_aggregator=aggregator)


def skewed_clients(examples, count: int):
    """A source of training cohorts, and every client's held-out rows."""
    owners = datasets.dirichlet_partition(examples[1], count, alpha=0.2, seed=0)
    train, test = datasets.ClientData.from_arrays(examples, owners).split_rows(0.15)
    source = train.as_data_source(20, shuffle=True, replace=False, seed=0, max_batches=20)
    return source, test.as_data_source(256).cohort(test.client_ids)


def accuracies(evaluate, process, state, held_out) -> tuple[float, np.ndarray]:
    """Over all held-out rows, and at each client that has any."""
    columns = evaluate(process.get_model_weights(state), held_out)
    counts = columns["num_examples"]
    each = columns["accuracy"][counts > 0]
    return np.average(each, weights=counts[counts > 0]), each


def compare(examples, rounds: int, evaluate, by_round, by_client) -> None:
    source, held_out = skewed_clients(examples, CLIENTS)
    cohort_of, spreads = source.selection_fn(COHORT), {}
    for name in STYLES:
        process, curve = build(name), {}
        state = process.initialize()
        for number in range(1, rounds + 1):
            state = process.next(state, cohort_of(number)).state
            if number % 5 == 0 or number == rounds:
                curve[number], spreads[name] = accuracies(evaluate, process, state, held_out)
        by_round.plot(list(curve), list(curve.values()), STYLES[name], label=name)
        worst = np.quantile(spreads[name], 0.1)
        print(f"{name}: {curve[rounds]:.1%} held out; a tenth of the clients are below {worst:.1%}")
    by_client.boxplot(list(spreads.values()), tick_labels=list(spreads))


def compare_privately(examples, rounds: int, epsilons, evaluate, by_epsilon) -> None:
    """SCAFFOLD is left out: its controls would reach the server without noise."""
    population = len(examples[1]) // PRIVATE_ROWS_A_CLIENT
    source, held_out = skewed_clients(examples, population)
    cohort_of = source.poisson_selection_fn(PRIVATE_SAMPLING)
    plan = {"sampling_rate": PRIVATE_SAMPLING, "rounds": rounds, "delta": DELTA}
    multipliers = [tff.privacy.noise_multiplier(epsilon=epsilon, **plan) for epsilon in epsilons]
    for name in ("FedAvg", "FedProx", "FedAdam"):
        scores = []
        for multiplier in multipliers:
            # The seed makes the figure repeat. A run that must be private has none.
            mean = tff.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(
                multiplier, population * PRIVATE_SAMPLING, CLIP, seed=0
            )
            process = build(name, mean)
            state = tff.simulation.run_training_process(process, cohort_of, rounds)
            scores.append(accuracies(evaluate, process, state, held_out)[0])
        by_epsilon.semilogx(epsilons, scores, STYLES[name], marker="o", label=name)
        found = ", ".join(f"{s:.1%} at {e:g}" for s, e in zip(scores, epsilons, strict=True))
        print(f"Private {name}, by epsilon: {found}")
    by_epsilon.set_xticks(epsilons, map(str, epsilons))
    by_epsilon.minorticks_off()
    by_epsilon.set_title(f"With privacy, over {population:,} clients")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=pathlib.Path, metavar="FOLDER", help="idx .gz files")
    parser.add_argument("--out", type=pathlib.Path, default="out", help="folder for the figure")
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--epsilons", type=float, nargs="+", default=EPSILONS)
    options = parser.parse_args(arguments)
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    try:
        examples, _ = load(options.data)
    except OSError as error:
        parser.error(f"cannot read the data: {error}")

    figure = Figure(figsize=(13, 4), layout="constrained")
    by_round, by_client, by_epsilon = figure.subplots(1, 3)
    evaluate = algorithms.build_per_client_eval(model_fn)
    compare(examples, options.rounds, evaluate, by_round, by_client)
    compare_privately(examples, options.rounds, options.epsilons, evaluate, by_epsilon)

    by_round.set(xlabel="round", title=f"{COHORT} of {CLIENTS} skewed clients a round")
    by_client.set(title="Each client's accuracy at the end")
    by_epsilon.set(xlabel=f"epsilon, at delta = {DELTA:g}")
    for axes in figure.axes:
        axes.set_ylabel("held-out accuracy")
        axes.grid(alpha=0.3)
    by_round.legend()
    by_epsilon.legend()
    options.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(path := options.out / "comparison.png", dpi=100)
    print(f"Saved {path}")


if __name__ == "__main__":
    main()
