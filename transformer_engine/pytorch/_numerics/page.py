"""A report as one HTML page. Names from the model are escaped, and never reach the script."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from string import Template

from . import plots, text
from .records import TENSORS, TensorNumerics

_CAPTIONS = {
    "amax": ("Amax", "the largest magnitude before the cast"),
    "error": ("Quantization error", "norm of the change over norm of the tensor"),
    "clipped": ("Clipped", "share of values beyond their scale's range"),
    "flushed": ("Flushed to zero", "share of nonzero values that became zero"),
}
# Plain rounding to E5M2 makes an error of 5%, and to NVFP4 one of 10 to 15%.
_NOTABLE = {"clipped": 0.001, "flushed": 0.2, "error": 0.2}


def _row(tensor: TensorNumerics) -> str:
    layer, label, format, amax, *shares = map(escape, text.cells(tensor))
    flags = [tensor.first_nonfinite is not None]
    flags += [getattr(tensor, measure) >= least for measure, least in _NOTABLE.items()]
    numbers = (f'<td class="n{" bad" * flag}">{n}</td>' for n, flag in zip([amax, *shares], flags))
    sparks = (plots.over_calls(tensor, measure) for measure in ("amax", "error"))
    return (
        f'<tr><td class="layer">{layer}</td><td><i class="{tensor.tensor}"></i>{label}</td>'
        f"<td>{format}</td>{''.join(numbers)}{''.join(f'<td>{s}</td>' for s in sparks)}</tr>"
    )


def _table(tensors: Iterable[TensorNumerics], name: str) -> str:
    titles = (*text.COLUMNS, "amax by call", "error by call")
    head = "".join(f'<th class="{"n" * (3 <= i < 7)}">{t}</th>' for i, t in enumerate(titles))
    rows = "\n".join(map(_row, tensors))
    table = f'<table><thead><tr>{head}</tr></thead><tbody id="{name}">\n{rows}\n</tbody></table>'
    return f'<div class="card wide">{table}</div>'


def render(
    tensors: Sequence[TensorNumerics], ranking: Sequence[TensorNumerics], unseen: Sequence[str]
) -> str:
    figures = (
        f'<figure class="card"><figcaption><b>{title}</b> {meaning}</figcaption>'
        f"{plots.by_layer(tensors, measure)}</figure>"
        for measure, (title, meaning) in _CAPTIONS.items()
    )
    calls = max((len(tensor.history["amax"]) for tensor in tensors), default=0)
    missing = escape(", ".join(map(text.printable, unseen)))
    template = Template(Path(__file__).with_name("page.html").read_text("utf-8"))
    return template.substitute(
        counts=f"Layers: {len(ranking)} · Tensors: {len(tensors)} · Calls: up to {calls}",
        verdict=escape(text.verdict(ranking[0])) if ranking else "Nothing was recorded.",
        worst=_table(ranking[:10], "worst"),
        legend="".join(f'<span><i class="{name}"></i>{name}</span>' for name in TENSORS),
        figures="\n".join(figures),
        all=_table(tensors, "all"),
        unseen=missing and f"<h3>Not recorded</h3><p>These {text.NOT_SEEN}: {missing}</p>",
    )
