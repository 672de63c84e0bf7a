"""A container comes back as its own constructor would have made it from the new items."""

import asyncio
import collections
import copy
import functools
import operator
import pickle

import keras
import numpy as np
import pytest

import fedcore as tff
import forms
from forms import portrait

local = tff.tensorflow.computation


@pytest.fixture(params=forms.MAKERS.values(), ids=forms.MAKERS)
def make(request):
    return request.param


def test_in_the_functions_of_structure(make):
    scaled = tff.structure.map_structure(lambda x: 10 * x, [make(1, 2)])
    assert portrait(scaled[0]) == portrait(make(10, 20))
    packed = tff.structure.pack_sequence_as(make(1, 2), tff.structure.flatten(make(3, 4)))
    assert portrait(packed) == portrait(make(3, 4))


def test_through_computations(make):
    made = local(lambda x: make(x, x + 1), np.int32)
    assert portrait(made(5)) == portrait(make(5, 6))
    assert portrait(local(lambda x: x)(make(1, 2))) == portrait(make(1, 2))

    @tff.federated_computation(tff.FederatedType(np.int32, tff.CLIENTS))
    def round_(values):
        each = tff.federated_map(made, values)
        return each, tff.federated_sum(each)

    each, total = round_([1, 10])
    assert list(map(portrait, each)) == [portrait(make(1, 2)), portrait(make(10, 11))]
    assert portrait(total) == portrait(make(11, 13))
    if make is not forms.MAKERS["Summed"]:  # Placed values cannot be added up in Python.
        at_server = tff.FederatedType(np.int32, tff.SERVER)
        zipped = tff.federated_computation(lambda x: tff.federated_zip(make(x, x)), at_server)
        assert portrait(zipped(7)) == portrait(make(7, 7))


def test_in_types_and_their_copies(make):
    kind = local(lambda: make(1, 2)).type_signature.result
    bare = tff.StructWithPythonType(tff.structure.to_elements(kind), type(make(1, 2)))
    assert kind == bare and hash(kind) == hash(bare)
    for copied in (pickle.loads(pickle.dumps(kind)), copy.deepcopy(kind)):
        assert portrait(tff.types.type_to_py_container((3, 4), copied)) == portrait(make(3, 4))


def test_in_checkpoints(make, tmp_path):
    manager = tff.program.FileProgramStateManager(tmp_path)
    asyncio.run(manager.save([make(3, 4)], 1))
    assert portrait(asyncio.run(manager.load(1, [make(1, 2)]))[0]) == portrait(make(3, 4))


def test_a_declared_type_keeps_its_form():
    spec = collections.defaultdict(list, a=np.int32)
    for kind in (spec, tff.StructWithPythonType(spec, collections.defaultdict)):
        assert local(lambda x: (x, len(x["absent"])), kind)({"a": 1})[0].default_factory is list
    same = local(lambda x: (x, x.w), forms.Weights(np.int32, np.int32))({"w": 1, "b": 2})
    assert portrait(same[0]) == portrait(forms.Weights(1, 2)) and same[1] == 1


def test_equal_types_with_other_forms_are_traced_apart_and_once():
    traces = []
    same = local(lambda x: traces.append(x) or x)
    for _ in range(2):
        for factory in (int, list, lambda: 7):
            assert same([collections.defaultdict(factory, a=1)])[0]["absent"] == factory()
    assert len(traces) == 3


def test_a_type_pickles_even_if_its_factory_does_not():
    kind = tff.to_type(collections.defaultdict(lambda: 0, a=np.int32))
    assert pickle.loads(pickle.dumps(kind)) == kind


def test_a_traced_attribute_is_refused_by_name():
    with pytest.raises(TypeError, match=r"A Tagged: .* attributes \['tag'\]"):
        local(lambda x: forms.Tagged({"a": x}, tag=x + 1), np.int32)


def test_other_sequences_keep_their_form():
    doubled = tff.structure.map_structure(lambda x: 2 * x, collections.deque([1, 2], maxlen=3))
    assert portrait(doubled) == portrait(collections.deque([2, 4], maxlen=3))


def test_no_attribute_brings_the_old_items_back():
    class Indexed(dict):
        def __init__(self, items):
            super().__init__(items)
            self.look_up = functools.partial(dict.get, self)

    chain = collections.ChainMap({"a": 1}, {"b": 2})
    assert tff.structure.map_structure(operator.neg, chain) == {"a": -1, "b": -2}
    assert local(lambda x: collections.ChainMap({"a": x}, {"b": 2}), np.int32)(1) == chain
    assert tff.structure.map_structure(operator.neg, Indexed({"a": 1})).look_up("a") == -1


def test_a_copy_of_a_layers_list_does_not_report_to_the_layer():
    layer = keras.layers.Layer()
    layer.parts = [1]
    tff.structure.map_structure(abs, layer.parts).append(keras.Variable(1.0))
    assert not layer.weights
