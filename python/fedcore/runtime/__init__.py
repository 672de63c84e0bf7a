"""Arguments in, evaluation, results out. Internal; `docs/architecture.md` has the outline."""
