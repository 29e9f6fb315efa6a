self-hosted-runner:
  labels: [gfx90a, gfx942, gfx950, single-gpu, multi-gpu, image-builder]
