"""Names that TFF has dropped give the line to write instead, and every such line runs."""

import asyncio
import fnmatch
import importlib
import inspect
import operator
import pickle
import re
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from fedcore import __main__ as command
from fedcore._removed import table
from project import migration
from project.test_package import public_modules

ROWS = [*table.RENAMED, *table.MISSING]
# A name for each pattern, with a made-up part for its stars.
OLD = [(row, name.replace("*", "x")) for row in ROWS for name in row.names.split()]


def line_for(row, name):
    return row.line.replace("NAME", name)


def test_each_old_name_is_missing_and_says_what_to_write():
    for row, name in OLD:
        with pytest.raises(AttributeError) as caught:
            operator.attrgetter(f"{row.within}.{name}".lstrip("."))(tff)
        assert line_for(row, name) in str(caught.value) and row.note in str(caught.value), name


def test_so_does_importing_it():
    for row, name in OLD:
        if row.within.rpartition(".")[2][:1].isupper():
            continue
        with pytest.raises(ImportError, match=re.escape(line_for(row, name) or row.note)):
            exec(f"from {f'fedcore.{row.within}'.rstrip('.')} import {name}")


@pytest.mark.parametrize(
    ("statement", "advice"),
    [
        ("import fedcore.utils", "tff.templates.IterativeProcess"),
        ("from fedcore.python.learning import model", "import fedcore as tff"),
        ("from fedcore.learning import framework", "tff.learning.models.ModelWeights"),
        ("from fedcore.learning import something_else", "coming-from-tff.md"),
    ],
)
def test_other_imports(statement, advice):
    with pytest.raises(ImportError, match=re.escape(advice)):
        exec(statement)


@pytest.fixture(scope="module")
def program():
    """The variables that the lines speak of."""
    dataset = tf.data.Dataset.from_tensors(([[1.0]], [[2.0]]))

    def network():
        return keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])

    def model_fn():
        return tff.learning.models.from_keras_model(network(), "mse", dataset.element_spec)

    optimizer = tff.learning.optimizers.build_sgdm(0.1)
    process = tff.learning.algorithms.build_weighted_fed_avg(model_fn, optimizer)
    state = process.initialize()
    return {
        "tff": tff,
        "tf": tf,
        "asyncio": asyncio,
        "process": process,
        "state": state,
        "model_fn": model_fn,
        "keras_model": network(),
        "loss": "mse",
        "client_optimizer_fn": optimizer,
        "server_optimizer_fn": optimizer,
        "dataset": dataset,
        "data": [dataset],
        "input_spec": dataset.element_spec,
        "noise_multiplier": 1.0,
        "clients_per_round": 10,
        "clip": 1.0,
        "arrays": np.zeros(2),
        "owners": [0, 1],
        "client_ids": ["a"],
        "dataset_fn": tf.data.Dataset.from_tensors,
        "client_data": tff.simulation.datasets.TestClientData({"a": [1]}),
        "weights": process.get_model_weights(state),
        **dict.fromkeys(("member", "type_spec", "other_type"), tff.to_type([np.float32])),
        "weights_type": tff.learning.models.weights_type_from_model(model_fn),
        "factory": tff.aggregators.MeanFactory(),
        "tensors": [tf.constant(1.0)],
        "variables": [tf.Variable(0.0)],
        "comp": tff.tensorflow.computation(lambda: [1.0]),
    }


@pytest.mark.parametrize("line", sorted({line_for(*old) for old in OLD} - {""}))
def test_each_line_runs(line, program):
    if line.startswith("tff.jax."):
        pytest.importorskip("jax")
    exec(line, dict(program))


def test_each_name_in_a_note_exists():
    notes = " ".join(row.note for row in [*ROWS, *table.KEYWORDS])
    for path in re.findall(r"`tff\.([\w.]+)", notes):
        operator.attrgetter(path)(tff)


@pytest.mark.parametrize("row", table.KEYWORDS, ids=lambda row: row.keywords.split()[0])
def test_each_keyword_is_refused_and_its_successor_taken(row, program):
    functions = {
        f"{module.__name__}.{name}".removeprefix("fedcore."): getattr(module, name)
        for module in public_modules()
        for name in module.__all__
    }
    new = eval(f"dict({row.argument})", dict(program))
    for pattern in row.functions.split():
        paths = fnmatch.filter(functions, pattern)
        assert paths
        for function in map(functions.get, paths):
            inspect.signature(function).bind_partial(**new)
            assert pickle.loads(pickle.dumps(function)) is function
            for keyword in row.keywords.split():
                assert keyword not in inspect.signature(function).parameters
                with pytest.raises(
                    TypeError, match=f"{keyword}.*{re.escape(row.argument or row.note)}"
                ):
                    function(**{keyword: True})


def test_an_instance_says_it_too_and_may_have_the_name_itself(program):
    with pytest.raises(AttributeError, match=r"process\.get_model_weights\(state\)"):
        _ = program["state"].model
    with pytest.raises(AttributeError, match="isinstance"):
        program["type_spec"].is_struct()
    model = program["model_fn"]()
    model.report_local_outputs = 3
    assert model.report_local_outputs == 3
    assert tff.to_type({"items": np.int32}).items == tff.TensorType(np.int32)


def test_the_page_shows_the_tables():
    page = migration.PAGE.read_text("utf-8")
    assert re.findall(r"<!-- ([A-Z]+) -->", page) == ["RENAMED", "KEYWORDS", "MISSING"]
    assert page == migration.with_current_tables(page), "Run tests/project/migration.py."


def test_a_program_for_federated_language():
    import fedcore as federated_language

    dataset = tf.data.Dataset.from_tensor_slices({"x": [[1.0, 2.0], [3.0, 4.0]]})
    element = tff.tensorflow.to_type(dataset.element_spec)
    assert str(element) == "<x=float32[2]>"
    sequence = federated_language.SequenceType(element)
    total = tff.tensorflow.computation(
        lambda rows: rows.reduce(tf.zeros(2), lambda old, row: old + row["x"]), sequence
    )

    @federated_language.federated_computation(
        federated_language.FederatedType(sequence, federated_language.CLIENTS)
    )
    def mean(clients):
        return federated_language.federated_mean(federated_language.federated_map(total, clients))

    context = tff.backends.native.create_sync_local_cpp_execution_context()
    with federated_language.framework.get_context_stack().install(context):
        result = mean([dataset, dataset.take(1)])
    manager = federated_language.program.MemoryReleaseManager()
    asyncio.run(manager.release(result, key=1))
    assert manager.values()[1].tolist() == [2.5, 4]


def reload_jax_computation():
    return importlib.import_module("fedcore.jax").__getattr__("computation")


@pytest.mark.parametrize(
    ("library", "extra", "use"),
    [
        ("jax", "jax", reload_jax_computation),
        ("jax.tree_util", "jax", lambda: tff.structure.register_struct_with_jax.__wrapped__()),
        ("ray", "ray", lambda: tff.backends.ray.create_ray_execution_context()),
        ("tensorboard", "tensorboard", lambda: tff.program.TensorBoardReleaseManager("logs")),
    ],
)
def test_a_missing_extra_is_named(library, extra, use, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ImportError, match=rf"fedcore\[{extra}\]"):
        use()


def test_the_command_names_its_extra(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    (path := tmp_path / "a.safetensors").write_bytes(b"\x0b\0\0\0\0\0\0\0{         }")
    with pytest.raises(SystemExit):
        command.main(["validate", str(path), str(path)])
    assert "fedcore[safetensors]" in capsys.readouterr().err
