"""How a case's results are stored, and compared with the stored ones."""

import json
from functools import cache

import numpy as np
import torch

from . import DATA, error_of, sample_of


def sample(tensor):
    return sample_of(tensor.detach().float().cpu().numpy())


def describe(value):
    if isinstance(value, torch.Tensor):
        return {"shape": list(value.shape), "dtype": str(value.dtype)}
    return json.loads(json.dumps(value))


@cache
def recorded():
    """Return the descriptions by case and key, and the samples by "case|key"."""
    with np.load(DATA / "results.npz") as samples:
        return json.loads((DATA / "results.json").read_text()), dict(samples)


def faults(name, results, tolerance):
    """List the ways in which `results` differ from the record of the case `name`."""
    descriptions, samples = recorded()
    found = []
    for key, expected in descriptions[name].items():
        if key not in results:
            found.append(f"{key} is missing")
        elif describe(results[key]) != expected:
            found.append(f"{key} is {describe(results[key])}, expected {expected}")
        elif isinstance(results[key], torch.Tensor):
            error = error_of(sample(results[key]), samples[f"{name}|{key}"])
            if not error <= tolerance:
                found.append(f"{key} is off by {error:.2e} (allowed {tolerance:.0e})")
    return found
