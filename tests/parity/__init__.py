"""Cases that hold this library to NVIDIA's results.

`data/` was recorded from NVIDIA Transformer Engine 2.20.2 on an H100. Inputs and weights come from
seeds, so a record holds only each result's shape, its dtype and a fixed sample of its values.

To record again, run `python -m parity.record OUT` and `python -m parity.flax_record OUT` from
`tests/`, with NVIDIA's engine installed and NVIDIA_TF32_OVERRIDE=0.
"""

from pathlib import Path

import numpy as np

DATA = Path(__file__).resolve().parent / "data"
SAMPLE = 768


def sample_of(array):
    flat = array.reshape(-1)
    if flat.size <= SAMPLE:
        return flat
    return flat[np.sort(np.random.RandomState(0).choice(flat.size, SAMPLE, replace=False))]


def error_of(got, want):
    """The relative L2 error."""
    got, want = np.asarray(got).astype(np.float64), np.asarray(want).astype(np.float64)
    return np.linalg.norm(got - want) / max(np.linalg.norm(want), 1e-3)
