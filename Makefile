# Every target sets up what it needs, in .venv. All it takes is Python 3.10 or later and Rust.
PYTHON ?= python3
PEER_PYTHON ?= $(PYTHON)
VENV ?= .venv
BIN := $(VENV)/bin
export TF_CPP_MIN_LOG_LEVEL ?= 2

RUST_SOURCES := $(shell find rust -type f) Cargo.toml
PYTEST := $(BIN)/pytest -q --numprocesses 2 --dist worksteal

.PHONY: demo test test-slow test-oldest lint docs oracle fuzz bench wheel

demo: $(VENV)/.built $(VENV)/.group-demo
	$(BIN)/python examples/find_bad_updates.py
	$(BIN)/python examples/digits_secure_sums.py --out out
	$(BIN)/python examples/digits_training.py --out out

test: $(VENV)/.built $(VENV)/.group-test
	cargo test --quiet -p fedcore-kernels
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.built $(VENV)/.group-test
	$(PYTEST) -m slow

# The tests, with each dependency at its lower bound. Those need PYTHON to be Python 3.10 to 3.12.
# That TensorFlow caps ml-dtypes and so JAX, and the tests of `fedcore.jax` are skipped.
test-oldest:
	mkdir -p .venv-oldest
	sed -n '/^dependencies/p; /^\[project.optional/,/^$$/p' pyproject.toml \
		| grep -oE '[a-z0-9-]+>=[0-9.]+' | grep -v ^jax | sed 's/>=/==/' > .venv-oldest/constraints.txt
	echo 'ml-dtypes<0.5' >> .venv-oldest/constraints.txt
	PIP_CONSTRAINT=$(abspath .venv-oldest/constraints.txt) $(MAKE) test test-slow VENV=.venv-oldest

lint: $(VENV)/.built $(VENV)/.group-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest fedcore._core --mypy-config-file pyproject.toml
	$(BIN)/lint-imports --no-cache
	cargo fmt --check
	PYO3_PYTHON=$(abspath $(BIN)/python) cargo clippy --quiet --all-targets -- -D warnings

# The manual and the API reference, as a site in out/site.
docs: $(VENV)/.built $(VENV)/.group-docs
	$(BIN)/python site/build.py

# A long comparison of generated programs with eager TensorFlow. It takes about 4 s a program.
oracle: $(VENV)/.built $(VENV)/.group-test
	PROGRAMS=$(or $(PROGRAMS),0:500) $(BIN)/pytest -q tests/runtime/test_oracle.py

fuzz: $(VENV)/.built $(VENV)/.group-fuzz
	PYTHONPATH=tests $(BIN)/python -m fuzz.run $(TARGET) out/fuzz/$(TARGET)

# The peers take about 10 GB, and TFF needs PEER_PYTHON to be Python 3.9 to 3.11.
bench: $(VENV)/.built $(VENV)/.group-bench .venv-tff/.created .venv-peers/.created
	$(BIN)/python benches/run.py $(ONLY)

.venv-tff/.created:
	PYTHON=$(PEER_PYTHON) benches/peers/install-tff .venv-tff
	touch $@

.venv-peers/.created:
	$(PEER_PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet jax drjax pfl torch==2.13.0 'flwr[simulation]'
	touch $@

wheel: $(VENV)/.created
	$(BIN)/maturin build --release --sdist --out dist --interpreter $(BIN)/python

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade 'pip>=25.1' 'maturin>=1.13,<2'
	touch $@

$(VENV)/.built: $(VENV)/.created pyproject.toml $(RUST_SOURCES)
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pip install --quiet --no-build-isolation --editable .
	touch $@

$(VENV)/.group-%: $(VENV)/.created pyproject.toml
	$(BIN)/pip install --quiet --group $*
	touch $@
