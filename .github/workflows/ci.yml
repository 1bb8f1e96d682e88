name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-15] # macos-15 is Apple Silicon
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run

  # What toys cannot show on Metal. SmolLM3 is left out, since it does not fit a runner's memory.
  trained-models:
    runs-on: macos-15
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: The default model, under a budget and in the benchmark
        run: make verify
        env:
          PYTEST_ADDOPTS: tests/thinking # the other job runs them all
      - name: A trained MTP head, against no drafter
        run: venv/bin/mlxserve bench --model mlx-community/Qwen3.5-4B-4bit --work decode --rounds 1
      - name: Pictures, embeddings, reranking and three ranks
        run: make test-models
        env:
          PYTEST_ADDOPTS: -k "sees or suggested or three_ranks"

  install:
    runs-on: macos-15
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - name: Install and upgrade as the README says
        run: |
          pipx install '.[vision,embeddings]'
          pipx reinstall mlxserve
          mlxserve run --model HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?" </dev/null

  service:
    runs-on: macos-15
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install the service with a toy model, under the real launchd
        run: |
          make venv/.installed
          venv/bin/python tests/toys.py "$RUNNER_TEMP/toy"
          make install-service FLAGS="--model $RUNNER_TEMP/toy"
          make install-service
          venv/bin/mlxserve doctor
      - name: Crash it, restart it and remove it
        run: |
          kill -9 "$(curl -fsS http://127.0.0.1:8080/health | jq .pid)"
          curl -fsS --retry 60 --retry-delay 1 --retry-all-errors http://127.0.0.1:8080/health
          venv/bin/mlxserve service restart
          venv/bin/mlxserve service logs
          make uninstall-service
          ! venv/bin/mlxserve service status
