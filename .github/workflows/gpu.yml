name: GPU

# No pull request starts this: the runners are our own machines, and would run a stranger's code.
on:
  push:
    branches: [main]
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      level:
        description: Test level
        type: choice
        options: ["1", "2", "3"]
        default: "2"
      image-arguments:
        description: Arguments of the Dockerfile, such as ROCM_VERSION=7.2.1 JAX_VERSION=0.8.2
        type: string
        default: ""

permissions:
  contents: read
  packages: read

jobs:
  image:
    uses: ./.github/workflows/image.yml
    permissions:
      contents: read
      packages: write
    with:
      arguments: ${{ inputs.image-arguments }}

  test:
    name: ${{ matrix.arch }}, ${{ matrix.runner }}
    needs: image
    runs-on: [self-hosted, "${{ matrix.arch }}", "${{ matrix.runner }}"]
    timeout-minutes: 360
    strategy:
      fail-fast: false
      matrix:
        arch: [gfx90a, gfx942, gfx950]
        runner: [single-gpu, multi-gpu]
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
      ARCH: ${{ matrix.arch }}
      CARDS: ${{ matrix.runner == 'multi-gpu' && 2 || 1 }}
      LEVEL: ${{ inputs.level || (github.event_name == 'schedule' && 3 || 1) }}
    steps:
      - uses: actions/checkout@v4
      - run: make test-gpu ARGS="$ARCH $CARDS $LEVEL"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: selftest-${{ matrix.arch }}-${{ matrix.runner }}
          path: build/selftest.txt
          if-no-files-found: ignore
