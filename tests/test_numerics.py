"""`NumericsReport`."""

import contextlib
import copy
import json
import math
import re
from html.parser import HTMLParser

import pytest
import torch
import torch.distributed as dist
from call_events import profile
from ranks import collectives, on_ranks
from test_convert import Block, check_sharding
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import RECIPES, assert_same_run, batch, error, small_model, train

import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.pytorch import NumericsReport, ops
from transformer_engine.pytorch._backend.device import arch_of
from transformer_engine.pytorch._backend.reference.scaling import FP8_DTYPES


def mixed(role):
    if role.tensor_type == "weight":
        return te.MXFP8Quantizer(te.DType.kFloat8E4M3)
    return te.DelayedScalingRequest()


ALL = RECIPES | {"nvfp4": recipe.NVFP4BlockScaling(), "custom": recipe.CustomRecipe(mixed)}


def under(mode):
    return te.autocast(enabled=mode != "plain", recipe=ALL.get(mode))


def recording(model):
    return NumericsReport(model, worst=0)


def numbers(report, keep=lambda name: name):
    """NaN, which is not equal to itself, becomes -1."""
    return {
        (keep(t.layer), t.tensor, t.columnwise): torch.tensor([*t.history.values()]).nan_to_num(-1)
        for t in report.tensors
    }


def assert_same_numbers(got, want):
    assert got.keys() == want.keys() and got
    for key in want:
        torch.testing.assert_close(got[key], want[key], msg=lambda m, key=key: f"{key}: {m}")


def expected(x, values, limit=math.inf):
    x, values = x.detach().double(), values.double()
    flushed = ((values == 0) & (x != 0)).sum() / (x != 0).sum()
    shares = [(x.abs() > limit).double().mean(), flushed, (values - x).norm() / x.norm()]
    return pytest.approx([float(each) for each in (x.abs().max(), *shares)], rel=1e-4)


def latest(tensor):
    return [values[-1] for values in tensor.history.values()]


def wide_ranging(*shape, device):
    values = torch.randn(shape) * 10 ** (-12 * torch.rand(shape))
    return (values * (torch.rand(shape) > 0.2)).to(device)


def test_it_measures_the_casts_made_with_delayed_scales(any_backend):
    layer = te.Linear(32, 24, device=any_backend)
    x, dy = (wide_ranging(21, n, device=any_backend) for n in (32, 24))
    with under("delayed"):
        y = layer(x)
    y.backward(dy)
    meta = layer.fp8_meta
    scales = [*meta["scaling_fwd"].scale[:2].clone(), meta["scaling_bwd"].scale[0].clone()]
    with torch.no_grad():
        layer.weight *= 2
    with recording(layer) as report:
        with under("delayed"):
            y = layer(50 * x)
        y.backward(50 * dy)
    fnuz = 2 * (arch_of(x.device).fp8 == "fnuz")
    given = zip((50 * x, layer.weight, 50 * dy), scales, (fnuz, fnuz, fnuz + 1))
    assert [t.tensor for t in report.tensors] == ["input", "weight", "gradient"]
    for got, (values, scale, format) in zip(report.tensors, given):
        top = torch.finfo(FP8_DTYPES[format]).max
        cast = (values.detach() * scale).clamp(-top, top).to(FP8_DTYPES[format]).float() / scale
        assert latest(got) == expected(values, cast, top / scale) and got.clipped > 0.02
    assert report.tensors[0].flushed > 0.2 and report.tensors[2].flushed > 0.02


def test_it_measures_both_casts_of_block_scaling(device):
    layer, x = te.Linear(64, 32, device=device), wide_ranging(64, 64, device=device)
    with recording(layer) as report, under("mxfp8"):
        layer(x)
    quantize = te.MXFP8Quantizer(te.DType.kFloat8E4M3)
    rows, columns = report.tensors[:2]
    assert latest(rows) == expected(x, quantize(x).dequantize()) and not rows.columnwise
    assert latest(columns) == expected(x.T, quantize(x.T).dequantize()) and columns.columnwise


def test_nvfp4_is_measured_as_the_product_saw_it(device):
    layer = te.Linear(32, 32, bias=False, init_method=nn.init.eye_, device=device)
    x = torch.randn(48, 32, device=device, requires_grad=True)
    with recording(layer) as report:
        with under("nvfp4"):
            y = layer(x)
        y.backward(dy := torch.randn_like(x))
    errors = {(t.tensor, t.columnwise): t.error for t in report.tensors}
    assert errors["input", False] == pytest.approx(error(y, x), rel=1e-3)
    assert errors["gradient", False] == pytest.approx(error(x.grad, dy), rel=1e-3)  # stochastic
    assert 0.05 < errors["input", True] < 0.2 and 0.05 < errors["gradient", True] < 0.2
    assert all(math.isnan(t.clipped) and t.format == "NVFP4" for t in report.tensors)


class Experts(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.experts = te.GroupedLinear(3, 32, 40, device=device)

    def forward(self, x):
        return self.experts(x.flatten(0, 1), [19, 0, 11])


def operations(device):
    norm, first = ops.RMSNorm(32, device=device), ops.Linear(32, 64, device=device)
    return ops.Sequential(norm, first, ops.SwiGLU(), ops.BasicLinear(32, 32, device=device))


def transformer(device):
    options = {"hidden_dropout": 0.1, "attention_dropout": 0.0, "device": device}
    return te.TransformerLayer(32, 48, 2, **options)


LAYERS = {
    small_model: ["0", "1.fc1", "1.fc2", "2"],
    Experts: ["experts[0]", "experts[1]", "experts[2]"],
    operations: ["1.basic_ops.0", "3"],
    transformer: [
        "self_attention.layernorm_qkv",
        "self_attention.proj",
        "layernorm_mlp.fc1",
        "layernorm_mlp.fc2",
    ],
}


@pytest.mark.parametrize("mode", ["plain", *ALL])
@pytest.mark.parametrize("build", LAYERS)
def test_it_changes_nothing_and_records_each_call_once(device, build, mode):
    model = build(device)
    runs, reports = [], []
    for reentrant in ("off", None, False, True):
        twin = copy.deepcopy(model)
        forward = twin
        if reentrant in (False, True):
            forward = lambda x, t=twin, r=reentrant: checkpoint(t, x, use_reentrant=r)  # noqa: E731
        torch.manual_seed(0)
        with contextlib.nullcontext() if reentrant == "off" else recording(twin) as report:
            runs.append(train(twin, under(mode)(forward), range(2)))
        reports.append(report)
    assert_same_run(runs[1], runs[0])
    plain = numbers(reports[1])
    assert {each.shape for each in plain.values()} == {(4, 2)} and not reports[1].unseen
    assert list(dict.fromkeys(t.layer for t in reports[1].tensors)) == LAYERS[build]
    for report in reports[2:]:
        assert_same_numbers(numbers(report), plain)


def test_the_kernels_give_the_same_results_while_it_records(kernels):
    model = nn.Sequential(te.LayerNormMLP(32, 32, activation="swiglu", device=kernels)).bfloat16()
    twin = copy.deepcopy(model)
    with recording(twin):
        got = train(twin, under("current")(twin), [1])
    assert_same_run(got, train(model, under("current")(model), [1]))


@pytest.mark.parametrize("mode", ["plain", *RECIPES, "custom"])
def test_fused_and_grouped_products_measure_as_separate_ones(device, mode):
    fused = nn.ModuleList([te.LayerNormMLP(32, 48, activation="relu", device=device)])
    fused.append(te.GroupedLinear(2, 32, 40, device=device))
    sizes = {"0.fc1": (32, 48), "0.fc2": (48, 32), "1[0]": (32, 40), "1[1]": (32, 40)}
    apart = nn.ModuleList(te.Linear(*size, device=device) for size in sizes.values())
    for layer, weight in zip(apart, (p for p in fused.parameters() if p.ndim == 2), strict=True):
        layer.weight = weight
    norm = te.LayerNorm(32, device=device)

    def separately(x):
        experts = torch.cat([apart[2](x[:7]), apart[3](x[7:])])
        return torch.cat([apart[1](apart[0](norm(x)).relu()), experts], 1)

    def together(x):
        return torch.cat([fused[0](x), fused[1](x, [7, 23])], 1)

    with recording(fused) as got, recording(apart) as want:
        for forward in (together, separately):
            for step in range(2):
                y = under(mode)(forward)(batch(step, device).flatten(0, 1))
                y.backward(torch.linspace(-1, 9, y.numel(), device=device).view_as(y) ** 5)
    assert_same_numbers(numbers(got), numbers(want, lambda name: list(sizes)[int(name)]))


def with_outlier(device):
    """In the sixth of eight blocks, one of the norm's gains is huge, and is then undone."""
    model = nn.Sequential(*(te.LayerNormMLP(32, 32, device=device) for _ in range(8)))
    with torch.no_grad():
        model[5].layer_norm_weight[3] = 1e6
        model[5].fc1_weight[:, 3] = 0
    return model


@pytest.mark.parametrize("mode", RECIPES)
def test_it_finds_a_planted_outlier(device, mode, capsys):
    model, x = with_outlier(device), batch(0, device)

    def step():
        y = x
        with under(mode):
            for block in model:
                y = y + block(y)
        y.square().sum().backward()

    step()  # delayed scales start at 1
    with NumericsReport(model, worst=3) as report:
        step()
    first, second = report.worst[:2]
    assert (first.layer, first.tensor) == ("5.fc1", "input") and first.amax > 1e6
    assert first.flushed > 0.5 and max(second.flushed, second.clipped, second.error) < 0.2
    lines = capsys.readouterr().out.splitlines()
    assert "worst 3 of 16" in lines[0] and lines[2].split()[:2] == ["5.fc1", "input"]


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.texts.append((self.tags[-1:], data))


def test_files_are_written_after_a_divergence(device, tmp_path, capsys):
    name = '</script><img src="x">&amp;$all é'
    layers = {key: te.Linear(32, 32, device=device) for key in ("a", name, "z\x1b", "idle<b>")}
    model, x = nn.ModuleDict(layers), batch(0, device)
    with pytest.raises(FloatingPointError), NumericsReport(model, tmp_path / "out/v1.2") as report:
        for spoiler in (0.0, math.inf, math.nan):
            with under("current"):
                y = model["z\x1b"](model[name](model["a"](x) + spoiler))
            y.sum().backward()
        raise FloatingPointError
    printed = capsys.readouterr().out
    assert f"first infinity was in the input of {name}, in its call 1" in printed
    assert "\x1b" not in printed and report.unseen == ["idle<b>"]

    saved = json.loads((tmp_path / "out/v1.2.json").read_text(), parse_constant=pytest.fail)
    entry = next(t for t in saved["tensors"] if t["layer"] == name)
    assert saved["worst"][0] == name and entry["history"]["amax"][1:] == ["Infinity", "NaN"]
    assert (entry["amax"], entry["first_nonfinite"], entry["clipped"]) == ("Infinity", 1, 1.0)

    source = (tmp_path / "out/v1.2.html").read_text("utf-8")
    page = Page(source)
    assert (["td"], name) in page.texts and page.tags.count("script") == 1
    assert not {"src", "href"} & page.attributes and "url(" not in source
    assert page.tags.count("figure") == 4 and "idle&lt;b&gt;" in source and 'nan"' not in source


def test_the_page_shows_growth_before_a_late_peak_and_shortens_long_labels(tmp_path):
    model = nn.ModuleDict({"long_" * 30 + "end": te.Linear(32, 32, device="cpu")})
    with NumericsReport(model, tmp_path / "page", 0):
        for size in (1.0, 1e3, 1e6, 1e30):
            next(model.children())(torch.full((1, 32), size))
    source = (tmp_path / "page.html").read_text("utf-8")
    line = re.search(r'<polyline class="input" points="(.*?)"', source)[1]
    assert [point.split(",")[1] for point in line.split()] == ["18.0", "16.5", "15.0", "3.0"]
    label = re.search(r'class="name".*?>(.*?)<', source)[1]
    assert len(label) < 40 and label.endswith("long_end")


def test_odd_tensors(device, tmp_path):
    with te.quantized_model_init():
        layer = te.Linear(32, 32, device=device)
    sizes = (0.0, 1e-30, 1e37)
    with NumericsReport(layer, tmp_path / "odd.html", 0) as report, under("current"):
        layer(torch.zeros(0, 32, device=device))
        for size in sizes:
            layer(torch.linspace(-1, 1, 32, device=device) * size)
    x, weight = report.tensors
    assert list(x.history["amax"]) == pytest.approx(sizes, rel=1e-6, abs=0) and x.clipped == 0
    assert x.history["error"][0] == 0 and all(0.01 < e < 0.04 for e in x.history["error"][1:])
    assert weight.error == 0 and weight.amax == pytest.approx(layer.weight.abs().max().item())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["odd.html", "odd.json"]


def test_it_costs_nothing_when_off():
    def calls():
        events = []
        profile(
            lambda: under("delayed")(model)(x).sum().backward(),
            lambda frame, event, _: events.append((event, frame.f_code.co_name)),
        )
        return events

    model, x = small_model("cpu"), batch(0, "cpu")
    report = recording(model)
    before = [calls() for _ in range(3)][-1]  # the second writes the tapes
    with report:
        assert len(calls()) > len(before)
        late = under("delayed")(model)(x)
    late.sum().backward()
    assert calls() == before
    assert {len(t.history["amax"]) for t in report.tensors if t.tensor == "gradient"} == {1}
    with report:  # it adds to what it has
        calls()
    assert len(report.tensors[0].history["amax"]) == 3


def test_compiled_layers_are_named_as_not_recorded(device):
    model, x = small_model(device), batch(0, device)
    model[2].compile(fullgraph=True, backend="eager")
    with recording(model) as report, under("current"):
        model(x)
    assert report.unseen == ["2"] and "ran compiled" in str(report)
    with report, torch.compiler.set_stance("force_eager"), under("current"):
        model(x)
    assert not report.unseen


def test_a_converted_model_has_its_own_names():
    model = Block()
    with pytest.raises(ValueError, match="Call convert"), recording(model):
        pass
    te.convert(model)
    with recording(model) as report:
        model(batch(0, "cpu"))
    assert [t.layer for t in report.tensors[::2]] == [
        "mixer.q+k",
        "mixer.o",
        "mlp.gate+up",
        "mlp.down",
    ]
    assert not report.unseen and {t.format for t in report.tensors} == {"float32"}


def test_misuse(tmp_path):
    model = small_model("cpu")
    with recording(model), pytest.raises(RuntimeError, match="already"), recording(model[0]):
        pass
    for arguments, message in [((5,), "path is 5"), ((tmp_path,), "folder"), ((None, -1), "worst")]:
        with pytest.raises((TypeError, ValueError), match=message):
            NumericsReport(model, *arguments)
    with NumericsReport(model, tmp_path / "empty", 0) as report:
        pass
    assert "nothing was recorded" in str(report) and (tmp_path / "empty.html").exists()


def on_each_rank(folder):
    group, rank = dist.group.WORLD, dist.get_rank()
    options = {"tp_group": group, "sequence_parallel": True, "set_parallel_mode": True}
    te.initialize_ub([64, 32], 2)
    for mode, overlaps in (("current", False), ("current", True), ("mxfp8", False)):
        torch.manual_seed(rank)
        model, x = te.LayerNormMLP(32, 64, ub_overlap_ag=overlaps, **options), torch.randn(32, 32)
        runs = []
        for records in (False, rank == 1):
            report = NumericsReport(model, folder / "report", 0)
            with report if records else contextlib.nullcontext(), collectives() as sent:
                y = under(mode)(model)(x.requires_grad_())
                grads = torch.autograd.grad(y, [x, *model.parameters()], x)
            runs.append(([y, *grads], sent))
        assert_same_run(runs[1][0], runs[0][0])
        assert runs[1][1] == runs[0][1]
        for tensor in report.tensors:
            assert 0.01 < tensor.error < 0.07, tensor
        assert rank == 0 or report.tensors[-1].amax == x.abs().max()
    assert rank == 0 or (folder / "report.rank1.json").exists()
    check_sharding()


@pytest.mark.level2
def test_one_rank_may_record_alone(tmp_path):
    """Ranks are slow to start, so these also shard a converted model."""
    on_ranks(2, on_each_rank, tmp_path)
