"""The manual: its code runs, its links lead somewhere, and it has every environment variable."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {str(p.relative_to(ROOT)): p for p in sorted([*ROOT.glob("docs/*.md"), ROOT / "README.md"])}
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)

RUN_ELSEWHERE = {"docs/ops.md"}  # by test_ops_custom.py
# What a page's text takes as given.
GIVEN = {
    "docs/optimizers.md": "import transformer_engine.pytorch as te; model = te.Linear(4, 4)",
    "docs/jax.md": """
import jax
from flax import linen as nn
key, axes = jax.random.key(0), (jax.sharding.AxisType.Auto,) * 2
mesh = jax.make_mesh((1, min(jax.device_count(), 2)), ("data", "model"), axes)
""",
}
# What must hold after a page's code.
AFTERWARDS = {
    "README.md": "all(p.grad.isfinite().all() and p.grad.any() for p in layer.parameters())",
}


def python_blocks(name):
    """Each after as many empty lines as put its line numbers right in a traceback."""
    text = PAGES[name].read_text()
    blocks = (found for found in FENCED.finditer(text) if found[1] == "python")
    return ["\n" * text.count("\n", 0, block.start(2)) + block[2] for block in blocks]


@pytest.mark.parametrize("name", [n for n in PAGES if python_blocks(n) and n not in RUN_ELSEWHERE])
def test_the_code_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in (GIVEN.get(name, ""), *python_blocks(name)):
        exec(compile(block, PAGES[name], "exec", dont_inherit=True), names)
    assert eval(AFTERWARDS.get(name, "True"), names)


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each link within the project."""
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        path, _, anchor = target.partition("#")
        if "://" not in path:
            yield (page.parent / path).resolve() if path else page, anchor


def test_links_resolve():
    broken = [
        f"{page.name}: {file.name}#{anchor}"
        for page in (*PAGES.values(), ROOT / "3rdparty/README.md")
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken


def test_the_readme_leads_to_every_page():
    reached, pages = {ROOT / "README.md"}, set(PAGES.values())
    while more := ({file for page in reached for file, _ in links(page)} & pages) - reached:
        reached |= more
    assert reached == pages


def sources(*folders):
    files = (file for folder in folders for file in (ROOT / folder).rglob("*"))
    kinds = (".py", ".sh", ".cmake", ".cpp", ".cu", ".h")
    return "\n".join(file.read_text() for file in files if file.suffix in kinds)


READS = (
    r"""(?:getenv|environ\.get|switch|words|count)\(\s*["']([A-Z][A-Z0-9_]+)["']""",
    r"ENV\{([A-Z][A-Z0-9_]+)\}",
    r"\$\{([A-Z][A-Z0-9_]+):-",
)
NOT_VARIABLES = {"NVTE_FP8_COLLECTION_NAME"}
THE_SYSTEMS = {"CXX", "GITHUB_STEP_SUMMARY", "XLA_FLAGS"}


def test_the_page_of_variables_follows_the_source():
    ours = sources("transformer_engine", "transformer_engine_torch", "csrc", "build_tools")
    everything = ours + sources("examples", "benchmarks", "tests")
    read = {name for pattern in READS for name in re.findall(pattern, everything)}
    read |= set(re.findall(r"\bNVTE_[A-Z0-9_]*[A-Z0-9]\b", ours)) - NOT_VARIABLES
    rows = re.findall(r"^\| (.*?) \|", PAGES["docs/environment.md"].read_text(), re.MULTILINE)
    listed = {name for row in rows for name in re.findall(r"`([A-Z][A-Z0-9_]+)`", row)}
    unlisted, unread = read - listed - THE_SYSTEMS, listed - set(re.findall(r"\w+", everything))
    assert not unlisted, "these need a row in docs/environment.md"
    assert not unread, "docs/environment.md lists these, but nothing reads them"
