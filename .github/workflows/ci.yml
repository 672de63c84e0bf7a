name: CI

on:
  push:
    branches: [main]
  pull_request:
  # Nothing is pinned, so this tries the newest TensorFlow, Keras, PyTorch and JAX.
  schedule:
    - cron: "0 4 * * 1"

permissions:
  contents: read

jobs:
  checks:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", command: make test-oldest }
          - { python: "3.11", command: .ci/run }
          - { python: "3.12", command: make test test-slow }
          - { python: "3.13", command: make test test-slow }
          - { python: "3.14", command: make test test-slow }
    runs-on: ubuntu-latest
    env:
      FEDCORE_REQUIRE_CLUSTER: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Allow the network namespace that the Ray tests run in
        run: |
          sudo sysctl --ignore --write kernel.apparmor_restrict_unprivileged_userns=0
          unshare --net --map-root-user true
      - run: ${{ matrix.command }}

  wheels:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.10", "3.11", "3.12", "3.13", "3.14"]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: PyO3/maturin-action@v1
        with:
          args: --release --out dist --interpreter ${{ matrix.python }}
          manylinux: auto
      - name: Run an example from the wheel
        shell: bash
        run: |
          python -m pip install dist/*.whl
          python examples/million_clients.py --clients 2000
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}-${{ matrix.python }}
          path: dist
