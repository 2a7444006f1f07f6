name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  everything:
    name: Linters, tests and editors on Linux
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          # The last one is `python3`. Some tests also start the oldest that gradsight supports.
          python-version: |
            3.10
            3.11
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: .ci/run

  # Only tests that use nothing of POSIX. Many of the others need signals, ptys, shell scripts or /proc.
  portable:
    name: Analysis and install on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    env:
      # The tests read and write files without naming an encoding.
      PYTHONUTF8: "1"
    steps:
      # The tests compare the fixtures and the docs with text that has Unix line ends.
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m pip install --editable ".[dev]"
      - run: python -m pytest -n 2 -m "not thorough" tests/syntax tests/index tests/domain tests/interp tests/ide
      - name: Check, fix, serve and probe from a wheel and from a git URL
        run: python -m pytest tests/cli/test_installed.py -k clean_install
      - if: runner.os == 'macOS'
        uses: actions/setup-node@v5
        with:
          node-version: 20
      - name: Build the extension and run its server
        if: runner.os == 'macOS' # the Makefile needs a POSIX shell
        run: python -m pytest tests/editors/test_bundle.py

  packages:
    name: Wheel, sdist and extension
    runs-on: ubuntu-latest
    timeout-minutes: 15
    env:
      GRADSIGHT_REPOSITORY_URL: ${{ github.server_url }}/${{ github.repository }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/setup-node@v5
        with:
          node-version: 20
      - run: make wheel vsix
      - uses: actions/upload-artifact@v4
        with:
          name: packages
          path: dist/
