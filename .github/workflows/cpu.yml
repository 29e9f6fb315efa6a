name: CPU

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: cpu-${{ github.ref }}
  cancel-in-progress: true

jobs:
  lint:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: make lint

  test:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        target: [test LEVEL=2, sanitize, test-install]
    steps:
      - uses: actions/checkout@v4
      - run: make ${{ matrix.target }}

  cross-build:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-24.04
    container: python:3.12-bookworm  # the HIP toolchain is set up on Debian 12, as root
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        target: [test-hip NVTE_ROCM_ARCH=all, doubles]
    steps:
      - uses: actions/checkout@v4
      - run: make ${{ matrix.target }}
