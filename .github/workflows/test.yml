name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2022]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    env:
      # pip keeps the compiled wheel, which the next run may load on another processor.
      CMAKE_ARGS: -DLLAVA_BUILD=OFF -DGGML_NATIVE=OFF
      CMAKE_BUILD_PARALLEL_LEVEL: 4
      OMP_WAIT_POLICY: passive
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
      - uses: actions/cache@v4
        with:
          path: ~/.cache/faultscope/zoo
          key: zoo-${{ matrix.os }}-${{ hashFiles('faultscope/zoo/manifest.toml') }}
      - run: python -m pip install --editable ".[dev]"
      - name: Lint
        if: matrix.os == 'ubuntu-24.04'
        run: |
          ruff check .
          ruff format --check .
          mypy
          lint-imports
      - name: The fast tier
        run: python -m pytest -m fast --numprocesses auto --dist loadfile
      - name: One fault in a real model
        run: python .ci/ports/inject.py
      - name: All other tests
        if: matrix.os == 'ubuntu-24.04'
        run: python -m pytest -m "not fast" --numprocesses auto --dist loadfile
