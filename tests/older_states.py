"""Scaling states as earlier versions of NVIDIA's engine lay them out. These follow its source at
1.0, 1.13 and 2.2, and no run of it wrote them."""

import io
import pickle

import torch

SIDES = ("fwd", "bwd")


def content_of(module):
    """What version 2 pickles."""
    content = pickle.loads(module.get_extra_state().numpy().tobytes())
    for ours in ("format_version", "fp8_flavour", "gemms_when_saved"):
        del content["extra_fp8_variables"][ours]
    return content


def by_role(content, experts):
    """The slot of an expert's tensor is `role * experts + expert`."""
    moved = dict(content)
    for side, roles in zip(SIDES, (3, 2)):
        order = [expert * roles + role for role in range(roles) for expert in range(experts)]
        for key in (f"scale_{side}", f"amax_history_{side}"):
            moved[key] = content[key][..., order]
    return moved


def as_version_1(content):
    """It has inverse scales and no recipe. Up to 1.5 it has views of the amaxes as well."""
    older = {key: value for key, value in content.items() if key != "recipe"}
    older |= {f"scale_inv_{side}": 1 / content[f"scale_{side}"] for side in SIDES}
    older["global_fp8_buffer"] = {"FWD_AMAX_3": [content["amax_history_fwd"][0]]}
    older["global_fp8_state"] = {"FP8_AUTOCAST_COUNTER": 3, "buffer_delete_key_fwd": None}
    older["extra_fp8_variables"] = content["extra_fp8_variables"] | {"autocast_id_fwd_stack": [3]}
    return older


def archived(content):
    """Version 1's container, which it leaves at its end."""
    torch.save(content, stream := io.BytesIO())
    return stream
