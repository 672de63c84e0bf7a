import ast
import importlib.metadata
import inspect
import pathlib
import subprocess
import sys

import pytest

import fedcore as tff
from shorthand import needs_jax


def test_work_without_tensorflow_does_not_load_it():
    script = """
import sys
import fedcore as tff
named = tff.structure.Struct.named
assert tff.structure.is_same_structure(named(a=[1]), named(a=[2]))
assert "numpy" not in sys.modules
import numpy as np
assert tff.kernels.bounded_sum(np.ones((2, 3), np.int32), 1).sum() == 6
total = tff.federated_computation(tff.federated_sum, tff.FederatedType(np.int32, tff.CLIENTS))
assert "federated_sum" in str(total)
assert total([1, 2]) == 3
assert "tensorflow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


@pytest.mark.slow
@needs_jax
def test_intrinsics_client_data_checkpoints_and_jax_do_without_tensorflow():
    fuller = pathlib.Path(__file__).with_name("without_tensorflow.py")
    subprocess.run([sys.executable, fuller], check=True, timeout=300)


def public_modules(module=tff):
    yield module
    for name in module.__all__:
        value = getattr(module, name)
        if isinstance(value, type(tff)):
            yield from public_modules(value)


def test_a_missing_name_points_to_the_migration_page():
    for module in public_modules():
        with pytest.raises(AttributeError, match=r"docs/coming-from-tff\.md"):
            _ = module.something_from_tff


def test_type_checkers_see_every_lazy_name():
    for module in public_modules():
        statements = list(ast.walk(ast.parse(inspect.getsource(module))))
        seen = {node.asname or node.name for node in statements if isinstance(node, ast.alias)}
        lazy = set(module.__all__) if "lazy_attributes" in seen else set()
        assert lazy <= seen, module.__name__


def test_the_version_is_the_distributions():
    assert tff.__version__ == importlib.metadata.version("fedcore")
