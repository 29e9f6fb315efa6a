"""Record every Flax case from whichever `transformer_engine` is importable."""

import json
import sys
from pathlib import Path

import jax
import numpy as np

from .flax_cases import CASES
from .flax_kinds import describe, sample

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    jax.devices()  # NVIDIA's norms load kernels while they are traced, and need a CUDA context
    descriptions, samples = {}, {}
    for name, case in CASES.items():
        results = case.run()
        descriptions[name] = {key: describe(value) for key, value in results.items()}
        samples |= {f"{name}|{k}": sample(v) for k, v in results.items() if hasattr(v, "dtype")}
    (folder / "flax.json").write_text(json.dumps(descriptions, separators=(",", ":")))
    np.savez_compressed(folder / "flax.npz", **samples)
