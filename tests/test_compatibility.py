"""docs/compatibility.md is true, and every name that it does not call absent is as NVIDIA's."""

import ast
import fnmatch
import re
from pathlib import Path

import pytest
import torch
from parity import api

import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.pytorch import cpp_extensions, distributed

ROOT = Path(__file__).parents[1]


def listed(heading):
    """The code in the first column of a section's table."""
    text = (ROOT / "docs/compatibility.md").read_text().split(f"## {heading}\n")[1].split("\n#")[0]
    cells = re.findall(r"^\| (.*?) \|", text, re.MULTILINE)
    return [name for cell in cells for name in re.findall(r"`(.*?)`", cell)]


def short(name):
    return name.replace(":", ".").removeprefix("transformer_engine.pytorch.")


def test_every_name_agrees_or_is_listed_as_absent():
    absent, faults = set(), {}
    for name, entry in api.NAMES.items():
        try:
            found = api.find(name)
        except (ImportError, AttributeError):
            assert not entry.get("needed"), name
            absent.add(short(name))
        else:
            faults[name] = list(api.faults(found, entry))
    assert {name: found for name, found in faults.items() if found} == {}
    matches = {each: fnmatch.filter(map(short, api.NAMES), each) for each in listed("Absent")}
    assert [pattern for pattern, names in matches.items() if not names] == []
    assert absent == {name for names in matches.values() for name in names}
    counts = f"{len(faults)} of the {len(api.NAMES)} names"
    assert counts in " ".join((ROOT / "docs/compatibility.md").read_text().split())


@pytest.mark.parametrize(
    ("recorded", "fault"),
    [
        (["a", "b=2"], "b differs"),
        (["b=1", "a"], "the order differs"),
        (["a", "*", "b=1"], "b differs"),
        (["b=1"], "a is required"),
        (["a", "b=1", "**rest"], "rest differs"),
    ],
)
def test_the_comparison_notices(recorded, fault):
    assert fault in api.faults(lambda a, b=1: None, {"params": recorded})


def test_the_arguments_with_no_effect_exist():
    files = [*ROOT.glob("transformer_engine/pytorch/**/*.py"), Path(recipe.__file__)]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    names = {node.arg for node in nodes if isinstance(node, ast.arg)}
    names |= {ast.unparse(node.target) for node in nodes if isinstance(node, ast.AnnAssign)}
    assert [name for name in listed("Accepted with no effect") if name not in names] == []


def attend(**options):
    q = torch.ones(2, 1, 1, 8)
    return te.DotProductAttention(1, 8)(q, q, q, **options)


def quantize_weights(chosen):
    with te.quantized_model_init(recipe=chosen):
        return te.Linear(16, 16)


ONES = torch.ones(2, 2)
REFUSED = {
    "offload_weights": lambda: te.get_cpu_offload_context(True, offload_weights=True),
    "external_coalescing": lambda: distributed.gather_along_first_dim(
        ONES, None, external_coalescing=True
    ),
    "gelu": lambda: cpp_extensions.general_gemm(ONES, ONES, gelu=True),
    "ub": lambda: cpp_extensions.general_gemm(ONES, ONES, ub=object()),
    "score_mod": lambda: attend(score_mod=abs),
    "thd_attention_policies": lambda: attend(thd_attention_policies=[{}]),
    "single_grouped_weight": lambda: te.GroupedLinear(2, 4, 4, single_grouped_weight=True),
    "single_grouped_bias": lambda: te.GroupedLinear(2, 4, 4, single_grouped_bias=True),
    "quantized_model_init": lambda: quantize_weights(recipe.CustomRecipe(abs)),
}


@pytest.mark.parametrize("name", sorted({*listed("Refused"), *REFUSED}))
def test_what_is_listed_as_refused_is(name):
    assert name in listed("Refused")
    with pytest.raises(NotImplementedError, match=name):
        REFUSED[name]()
