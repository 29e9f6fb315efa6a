name: Image

on:
  workflow_call:
    inputs:
      arguments:
        type: string
        default: ""
    outputs:
      image:
        value: ${{ jobs.image.outputs.image }}
  workflow_dispatch:
    inputs:
      arguments:
        description: Arguments of the Dockerfile, such as ROCM_VERSION=7.2.1 JAX_VERSION=0.8.2
        type: string
        default: ""

permissions:
  contents: read
  packages: write

jobs:
  image:
    name: Build the image if it is missing
    runs-on: [self-hosted, image-builder]
    timeout-minutes: 720
    outputs:
      image: ${{ steps.ensure.outputs.image }}
    steps:
      - uses: actions/checkout@v4
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - id: ensure
        env:
          ARGUMENTS: ${{ inputs.arguments }}
        run: |
          image=$(xargs python3 -m build_tools.ci.image "ghcr.io/$GITHUB_REPOSITORY/ci" <<<"$ARGUMENTS")
          echo "image=$image" >>"$GITHUB_OUTPUT"
        shell: bash
