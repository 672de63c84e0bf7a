import pytest

pytest.importorskip("torch")


@pytest.fixture
def never_looped(monkeypatch):
    """A chunk that `vmap` refuses is looped in silence, so `explain` alone proves nothing."""
    from fedcore.torch import looping

    run = looping.run

    def only_gradients(blueprint, job, *args, **kwargs):
        assert job.stepper is None, "The clients were looped."
        return run(blueprint, job, *args, **kwargs)

    monkeypatch.setattr(looping, "run", only_gradients)
