"""`ClientData` pads uneven rows with zeros, which a loss must not take for labels."""

import numpy as np
import pytest

import fedcore as tff

torch = pytest.importorskip("torch")
nn = torch.nn
ROWS = [np.array(row) for row in ([1, 2, 3], [2], [3, 1], [1, 1, 2])]


class Tagger(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens).transpose(1, 2)


def first_loss(module, arrays, loss, shuffle):
    data = tff.simulation.datasets.ClientData.from_arrays(arrays, [0, 0, 1, 1])
    source = data.as_data_source(2, shuffle=shuffle)
    model = tff.learning.models.from_torch(module, loss, source.federated_type.member.element)
    process = tff.learning.algorithms.build_weighted_fed_avg(
        model, tff.learning.optimizers.build_sgdm(0.1)
    )
    metrics = process.next(process.initialize(), source.cohort([0, 1])).metrics
    return metrics["client_work"]["train"]["loss"]


@pytest.mark.parametrize("shuffle", [False, True])
def test_padded_labels_are_refused_unless_the_loss_ignores_them(shuffle):
    module = Tagger(4, 4)
    with pytest.raises(ValueError, match="labels: expected rows of one length"):
        first_loss(module, (ROWS, ROWS), nn.CrossEntropyLoss(), shuffle)
    found = first_loss(module, (ROWS, ROWS), nn.CrossEntropyLoss(ignore_index=0), shuffle)
    tokens = [torch.tensor(np.concatenate(ROWS[at : at + 2])) for at in (0, 2)]
    losses = [nn.functional.cross_entropy(module.weight[x], x).item() for x in tokens]
    assert found == pytest.approx(np.mean(losses), rel=1e-5)


def test_uneven_inputs_beside_even_labels_train():
    module, labels = nn.EmbeddingBag(4, 2, padding_idx=0), np.array([0, 1, 1, 0])
    found = first_loss(module, {"x": ROWS, "label": labels}, nn.CrossEntropyLoss(), False)
    outputs = torch.stack([module.weight[row].mean(0) for row in ROWS])
    wanted = nn.functional.cross_entropy(outputs, torch.tensor(labels))
    assert found == pytest.approx(wanted.item(), rel=1e-5)
