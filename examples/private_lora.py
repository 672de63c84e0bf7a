"""Fine-tunes a pretrained text model with LoRA over 5,000 clients, privately and resumably.

The texts are made up here: each client asks its own assistant for a few things. Stop the run at
any time, and the same command goes on from its last round. It needs the extras `torch` and
`privacy`, and `transformers` and `peft`. The first run downloads the model, of 90 MB.
"""

import argparse

import numpy as np
import peft
import torch
import transformers

import fedcore as tff

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CLIENTS, RATE, EPSILON, DELTA = 5000, 0.01, 2.0, 1e-5
OPENINGS = ["", "please", "could you", "hey, now", "I want you to", "when you can,", "quickly"]
REQUESTS = [
    ["play some jazz", "skip this song", "turn the music up", "put on my favourite album"],
    ["say if it will rain", "check the forecast", "see how cold it is", "look out for snow"],
    ["wake me at seven", "set a timer", "cancel my alarm", "remind me in an hour"],
    ["find the way home", "avoid the motorway", "book a taxi", "show the nearest station"],
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=15)
parser.add_argument("--out", default="out/private_lora")
options = parser.parse_args()

rng = np.random.default_rng(0)
owners = np.repeat(np.arange(CLIENTS), 8)
habits = rng.dirichlet(np.ones(len(REQUESTS)), CLIENTS)
labels = np.array([rng.choice(len(REQUESTS), p=habits[owner]) for owner in owners])
texts = [f"{rng.choice(OPENINGS)} {rng.choice(REQUESTS[label])}" for label in labels]
tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(texts, padding=True, return_tensors="pt")
data = tff.simulation.datasets.ClientData.from_arrays({**tokens, "labels": labels}, owners)
source = data.as_data_source(8)

torch.manual_seed(0)
network = peft.get_peft_model(
    transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=4),
    peft.LoraConfig(task_type="SEQ_CLS", r=2, lora_dropout=0.1, target_modules=["query", "value"]),
)
model = tff.learning.models.from_torch(
    network,
    loss=lambda outputs, labels: outputs.loss,
    input_spec=source.federated_type.member.element,
    metrics={"accuracy": lambda outputs, labels: outputs.logits.argmax(-1) == labels},
)
plan = {"sampling_rate": RATE, "rounds": options.rounds, "delta": DELTA}
noise = tff.privacy.noise_multiplier(epsilon=EPSILON, **plan)
private = tff.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(noise, RATE * CLIENTS, 0.1)
process = tff.learning.algorithms.build_unweighted_fed_avg(
    model,
    lambda parameters: torch.optim.SGD(parameters, 1.0),
    tff.learning.optimizers.build_sgdm(5.0, momentum=0.5),
    model_aggregator=private,
)
state = tff.simulation.run_training_process(
    process,
    source.poisson_selection_fn(RATE),
    options.rounds,
    program_state_manager=tff.program.FileProgramStateManager(f"{options.out}/checkpoints"),
    metrics_managers=[tff.program.CSVFileReleaseManager(f"{options.out}/metrics.csv")],
    delta=DELTA,
)

process.get_model_weights(state).assign_weights_to(network)
network.save_pretrained(f"{options.out}/adapter")
with torch.no_grad():
    guesses = network.eval()(**{name: x[:500] for name, x in tokens.items()}).logits.argmax(-1)
print(f"Accuracy: {np.mean(guesses.numpy() == labels[:500]):.1%}")
