name: CI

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
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # The compatibility tests install earlier releases from the git history.
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install micromamba, which scripts/install-tools uses for MinIO and FFmpeg
        uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Install the CPU build of PyTorch, because the default build takes several GB
        run: |
          python -m venv .venv
          pipx run uv pip install --python .venv/bin/python --torch-backend cpu --constraint constraints.txt torch
      - run: .ci/run
