"""Each client and round has its own random numbers, whatever runs beside it."""

import functools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fedcore as tff
from torch_language import by_hand
from torch_language.by_hand import path_of

WIDTH = 2000


class Noise(nn.Module):
    """A step at a rate of 1 lowers `sums` by `draw` of a tensor of ones."""

    def __init__(self, draw, is_looped=False):
        super().__init__()
        self.sums, self.draw, self.is_looped = nn.Parameter(torch.zeros(WIDTH)), draw, is_looped

    def forward(self, x):
        if self.is_looped:
            x.sum().item()
        return (self.sums * self.draw(torch.ones_like(self.sums))).sum()


def batches(*numbers):
    return [(np.full((1, 1), number, np.float32), np.zeros(1, np.int64)) for number in numbers]


def drawn(module, data, shift=0.0):
    """What each client's update is."""
    model = by_hand.model_of(module, data, lambda outputs, labels: outputs)
    work = tff.learning.templates.build_model_delta_client_work(
        model, tff.learning.optimizers.build_sgdm(1.0), tff.learning.ClientWeighting.UNIFORM
    )
    weights = model.first_weights()._replace(trainable={"sums": np.full(WIDTH, shift, np.float32)})
    results = work.next(work.initialize(), [weights] * len(data), data).result
    return np.stack([result.update["sums"] for result in results])


def dropout(ones):
    return nn.functional.dropout(ones, 0.2)


def global_states():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()


# With the mean and the deviation.
TOGETHER = {
    "dropout": (dropout, 1, 0.5),
    "bernoulli": (lambda ones: torch.bernoulli(ones * 0.2), 0.2, 0.4),
    "randn": (lambda ones: torch.randn(WIDTH), 0, 1),
    "randn_like": (torch.randn_like, 0, 1),
    "rand": (lambda ones: torch.rand(WIDTH), 0.5, 12**-0.5),
}
ALONE = {
    "uniform_": (lambda ones: ones.uniform_(1, 3), 2, 3**-0.5),
    "randint": (lambda ones: torch.randint(2, (WIDTH,)), 0.5, 0.5),
    "randperm": (lambda ones: torch.randperm(WIDTH) / WIDTH, 0.5, 12**-0.5),
    "poisson": (torch.poisson, 1, 1),
    "double": (lambda ones: torch.randn(WIDTH, dtype=torch.float64).float(), 0, 1),
    "own vmap": (torch.vmap(torch.randn_like, randomness="different"), 0, 1),
    "numpy": (lambda ones: torch.tensor(np.random.randn(WIDTH), dtype=torch.float32), 0, 1),
    "python": (lambda ones: torch.tensor([random.gauss(0, 1) for _ in range(WIDTH)]), 0, 1),
}


@pytest.mark.parametrize("name", TOGETHER | ALONE)
def test_clients_draw_apart_and_again_alike_and_leave_the_users_generators(name):
    draw, mean, deviation = (TOGETHER | ALONE)[name]
    data, before = [batches(0), batches(1), *[batches(2)] * 6], global_states()
    found = drawn(Noise(draw), data)
    assert global_states() == before
    np.testing.assert_allclose([found.mean(), found.std()], [mean, deviation], atol=0.03)
    assert np.abs(np.corrcoef(found) - np.eye(len(data))).max() < 0.1
    torch.rand(()), random.random(), np.random.rand()
    np.testing.assert_array_equal(drawn(Noise(draw), data), found)


@pytest.mark.parametrize("name", TOGETHER)
def test_lockstep_draws_what_the_loop_does(name, request):
    data = [batches(0, 1), batches(1), batches(2, 3, 4), batches(5, 6)]
    wanted = drawn(Noise(TOGETHER[name][0], is_looped=True), data)
    request.getfixturevalue("never_looped")
    np.testing.assert_allclose(drawn(Noise(TOGETHER[name][0]), data), wanted, atol=1e-6)


@pytest.mark.parametrize("is_looped", [False, True])
def test_steps_and_rounds_differ_and_company_changes_nothing(is_looped):
    module, own = Noise(dropout, is_looped), batches(7, 7)
    (alone,) = drawn(module, [own])
    assert set(alone) == {0, 1.25, 2.5}
    np.testing.assert_array_equal(drawn(module, [*map(batches, range(5)), own])[-1], alone)
    assert abs(np.corrcoef(drawn(module, [own], shift=1.0)[0], alone)[0, 1]) < 0.1


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("is_looped", [False, True])
@pytest.mark.parametrize("name", ["dropout", "randint"])
def test_checkpointing_a_block_changes_no_number(name, is_looped, is_reentrant):
    draw, data = (TOGETHER | ALONE)[name][0], [batches(0, 1), batches(1)]

    class Blocks(Noise):
        def forward(self, x):
            if is_looped:
                x.sum().item()
            first = self.draw(lambda sums: sums * draw(torch.ones(WIDTH)), self.sums)
            return self.draw(lambda sums: sums * draw(torch.ones(WIDTH)), first).sum()

    checkpointed = Blocks(functools.partial(checkpoint, use_reentrant=is_reentrant))
    wanted = drawn(Blocks(lambda block, sums: block(sums)), data)
    np.testing.assert_array_equal(drawn(checkpointed, data), wanted)
    assert "one thread" not in path_of_noise(checkpointed)
    assert torch.random.default_generator is torch.default_generator


def path_of_noise(module):
    return path_of(by_hand.fed_avg(module, [batches(0)], loss=lambda outputs, labels: outputs))


def test_a_block_that_rewinds_the_generator_by_name_is_recomputed_with_the_same_mask():
    class Recomputed(torch.autograd.Function):
        @staticmethod
        def forward(context, sums):
            context.state = torch.default_generator.get_state()
            return dropout(sums + 1)

        @staticmethod
        def backward(context, gradient):
            now = torch.default_generator.get_state()
            torch.default_generator.set_state(context.state)
            again = dropout(gradient)
            torch.default_generator.set_state(now)
            return again

    class Rewound(Noise):
        def forward(self, x):
            kept = Recomputed.apply(self.sums)
            # Its gradient is the product of the two passes' masks.
            return (kept * kept.detach().sign()).sum()

    assert abs(drawn(Rewound(None), [batches(0), batches(1)]).mean() - 1) < 0.03


def forked(ones):
    with torch.random.fork_rng([]):
        torch.manual_seed(5)
        return torch.rand(WIDTH)


def forked_by_name(ones):
    state = torch.default_generator.get_state()
    torch.default_generator.manual_seed(5)
    return torch.rand(WIDTH), torch.default_generator.set_state(state)


SEEDED = {
    "forked": forked,
    "forked by name": lambda ones: forked_by_name(ones)[0],
    "for good": lambda ones: torch.manual_seed(5) and dropout(ones) + torch.randperm(WIDTH),
    "by name": lambda ones: torch.default_generator.manual_seed(5) and torch.randn(WIDTH),
    "its result": lambda ones: torch.rand(WIDTH, generator=torch.manual_seed(5)) + dropout(ones),
    "a state": lambda ones: (
        torch.set_rng_state(torch.Generator().manual_seed(5).get_state()) or torch.rand(WIDTH)
    ),
    "numpy": lambda ones: np.random.seed(5) or torch.tensor(np.random.rand(WIDTH)).float(),
}


@pytest.mark.parametrize("name", SEEDED)
def test_a_model_that_seeds_itself_gets_the_numbers_of_its_seed(name):
    before = global_states()
    found = drawn(Noise(SEEDED[name]), list(map(batches, range(8))))
    assert global_states() == before
    np.testing.assert_array_equal(found, [SEEDED[name](torch.ones(WIDTH))] * 8)


def test_a_seed_for_some_data_holds_for_that_data_and_until_it_is_undone():
    class Sometimes(Noise):
        def forward(self, x):
            fixed = forked(None) if x.sum() == 77 else 0
            return (self.sums * (fixed + dropout(torch.ones(WIDTH)))).sum()

    data = [batches(77), batches(1)]
    wanted = drawn(Noise(dropout), data) + np.stack([forked(None), np.zeros(WIDTH)])
    np.testing.assert_allclose(drawn(Sometimes(None), data), wanted, atol=1e-6)


def test_a_step_never_moves_the_generator_that_other_threads_draw_from():
    seen = []

    def block(ones):
        seen.append(torch.default_generator.get_state().tolist())
        # As a data set on another thread would.
        torch.rand((), generator=torch.default_generator)
        return ones * ones

    class Sometimes(Noise):
        def forward(self, x):
            is_long = x.sum() == 77
            return (
                checkpoint(block, self.sums, use_reentrant=False) if is_long else self.sums
            ).sum()

    drawn(Sometimes(None), [batches(77)])
    forward, backward = seen
    assert forward != backward


def test_a_generator_on_the_module_starts_afresh_at_each_client():
    class Own(Noise):
        def forward(self, x):
            return (self.sums * torch.rand(WIDTH, generator=self.generator)).sum()

    module = Own(None)
    module.generator = torch.Generator().manual_seed(1)
    found = drawn(module, list(map(batches, range(20))))
    np.testing.assert_array_equal(found, [torch.rand(WIDTH, generator=module.generator)] * 20)


def test_dropout_does_not_change_a_models_path():
    data = by_hand.clients()
    small = by_hand.network(nn.Dropout(0.5), nn.AlphaDropout(0.1))
    large = by_hand.network(nn.Linear(5, 9000), nn.Dropout(0.5), nn.Linear(9000, 5))
    assert "vectorised" in path_of(by_hand.fed_avg(small, data))
    assert "a thread for each core" in path_of(by_hand.fed_avg(large, data))


class Augmented(torch.utils.data.Dataset):
    reads = 0

    def __len__(self):
        return 48

    def __getitem__(self, row):
        self.reads += 1
        return torch.randn(3) + random.random(), row % 2


class Rewinding(nn.Module):
    """It rewinds the generator only for short batches, which no made-up batch is."""

    def forward(self, x):
        return checkpoint(dropout, x, use_reentrant=False) if len(x) == 2 else dropout(x)


@pytest.mark.parametrize("middle", [nn.Dropout(), nn.RReLU(), Rewinding()])
def test_a_model_that_draws_trains_on_a_data_set_that_draws(middle):
    dataset = Augmented()
    data = tff.simulation.datasets.ClientData.from_dataset(dataset, np.arange(48) % 8)
    cohort = data.as_data_source(4, seed=0).cohort(data.client_ids)
    module, read = by_hand.network(middle), list(map(list, cohort.as_numpy()))
    process, dataset.reads = by_hand.fed_avg(module, read), 0
    found = by_hand.trained(process, module, cohort)
    if isinstance(middle, nn.Dropout):
        assert dataset.reads == 48 + 8 * 4
    by_hand.assert_close(found, by_hand.trained(process, module, read))
