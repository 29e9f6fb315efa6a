name: Downstream

on:
  schedule:
    - cron: "17 5 * * *"
  workflow_dispatch:
    inputs:
      choices:
        description: Such as "peft@main pytorch==2.12.0". By default, every row of the table
        type: string
        default: ""

permissions:
  contents: read
  packages: read

env:
  CHOICES: ${{ inputs.choices }}

jobs:
  cpu:
    runs-on: ubuntu-24.04
    container: python:3.12-bookworm
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v4
      - run: make downstream ARGS="$CHOICES"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: downstream-cpu
          path: build/downstream/*.log

  image:
    uses: ./.github/workflows/image.yml
    permissions:
      contents: read
      packages: write

  gpu:
    needs: image
    runs-on: [self-hosted, gfx942, single-gpu]
    timeout-minutes: 1200
    container:
      image: ${{ needs.image.outputs.image }}
      credentials:
        username: ${{ github.actor }}
        password: ${{ github.token }}
      volumes:
        - transformer-engine-cache:/cache
      options: --device /dev/kfd --device /dev/dri --group-add video --shm-size 16g
    env:
      NVTE_CACHE_DIR: /cache
      NVTE_ROCM_ARCH: gfx942
    steps:
      - uses: actions/checkout@v4
      - run: make test-gpu ARGS="gfx942 1"
      - run: make downstream ARGS="$CHOICES"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: downstream-gpu
          path: build/downstream/*.log
