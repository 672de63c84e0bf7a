import jax
import pytest


@pytest.fixture(autouse=True)
def _quick_compiling():
    """These tests' time would go to XLA's optimisations."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
