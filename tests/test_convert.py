"""`convert`, on models of plain PyTorch."""

import copy
import io
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import MODES, assert_same_run, error, scales_of, train, under

import transformer_engine.pytorch as te
from transformer_engine.pytorch import convert
from transformer_engine.pytorch._convert import fusion


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.epsilon = nn.Parameter(torch.rand(32) + 0.5), 0.01

    def normalized(self, x):
        return x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + self.epsilon)

    def forward(self, x):
        return self.weight * self.normalized(x).to(x.dtype)


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.o = nn.Linear(32, 32), nn.Linear(32, 16), nn.Linear(32, 32)

    def forward(self, x):
        q, k = self.q(x).view(-1, 16), self.k(x).clamp_(-1, 1)  # both need a tensor of its own
        return self.o(q.view(x.shape) * k.repeat(1, 1, 2))


class Mlp(nn.Module):
    after = None

    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(32, 48, bias=False), nn.Linear(32, 48, bias=False)
        self.down, self.act = nn.Linear(48, 32), nn.SiLU()

    def forward(self, x):
        y = self.down(self.act(self.gate(x)) * self.up(x))
        return y if self.after is None else self.after(y)


class Block(nn.Module):
    def __init__(self, norm=Norm, mixer=Mixer, mlp=Mlp):
        super().__init__()
        self.norm1, self.mixer, self.norm2, self.mlp = norm(), mixer(), norm(), mlp()

    def forward(self, x):
        h = self.norm1(x)
        x = x + self.mixer(x=h)
        return x + self.mlp(self.norm2(x))


def with_copy(model, device="cpu", **options):
    original = copy.deepcopy(model.to(device))
    return model, original, convert(model, **options)


def results(model, x):
    x = x.clone().requires_grad_()
    model.zero_grad()
    y = model(x)
    y.float().square().sum().backward()
    return [y, x.grad, *(p.grad for p in model.parameters())]


def assert_alike(model, original, tolerance=1e-5, dtype=torch.float32):
    x = torch.randn(5, 3, 32).to(next(model.parameters()).device, dtype)
    for got, want in zip(results(model, x), results(original, x), strict=True):
        assert (got is None) == (want is None)
        assert want is None or (got.dtype == want.dtype and error(got, want) < tolerance)


def ran_in_fp8(model, x=None):
    with under("current"):
        model(torch.randn(5, 3, 32) if x is None else x)
    return [name for name, module in model.named_modules() if getattr(module, "fp8", False)]


def test_layers_of_torch_nn(any_backend):
    norms = [nn.LayerNorm(32, 0.1), nn.LayerNorm(32, bias=False), nn.RMSNorm(32)]
    model = nn.Sequential(*norms, nn.Linear(32, 7), nn.Sequential(nn.Linear(7, 32, bias=False)))
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    model, original, report = with_copy(model, any_backend)
    assert report.converted == ["0", "1", "2", "3", "4.0"] and not report.left_alone
    kinds = [te.LayerNorm, te.LayerNorm, te.RMSNorm, te.Linear]
    for layer, kind, before in zip(model, kinds, original):
        assert isinstance(layer, kind) and isinstance(layer, type(before))
    assert_alike(model, original)
    tiny = torch.full((1, 32), 1e-4, device=any_backend)  # shows the default epsilon
    assert error(model[2](tiny), original[2](tiny)) < 1e-5


@pytest.mark.parametrize("mode", MODES)
def test_a_block_is_fused(device, mode):
    model, original, report = with_copy(Block(), device)
    mlp = ["mlp.gate", "mlp.up", "mlp.down"]
    assert report.fused == {"norm1": ["mixer.q", "mixer.k"], "norm2": mlp}
    assert_alike(_Under(model, mode), original, _TOLERANCE[mode])
    fused = [model.mixer.fused.fp8, model.mlp.fused.fp8, model.mixer.o.fp8]
    assert fused == [mode != "plain"] * 3 and not model.mixer.q.fp8
    assert_alike(model.mlp, original.mlp)  # its parts still work alone
    assert_alike(model.norm1, original.norm1)


_TOLERANCE = dict.fromkeys(MODES, 0.2) | {"plain": 1e-5}


class _Under(nn.Module):
    def __init__(self, model, mode):
        super().__init__()
        self.model, self.mode = model, mode

    def forward(self, x):
        with under(self.mode):
            return self.model(x)


def test_dtypes_are_those_of_the_original(device):
    model, original, _ = with_copy(nn.Sequential(Block(), nn.LayerNorm(32), Norm()), device)
    x = torch.randn(5, 3, 32, device=device)
    with torch.autocast(device, torch.bfloat16):
        for part, before in zip(model, original):
            for given in (x, x.bfloat16()):
                assert part(given).dtype == before(given).dtype
                assert error(part(given), before(given)) < 0.02
    assert_alike(model[0], original[0], 0.01, torch.bfloat16)  # its norms widen the input
    assert_alike(model[0].bfloat16(), original[0].bfloat16(), 0.03, torch.bfloat16)


def test_a_residual_beyond_float16_is_normalized_before_it_is_narrowed(device):
    model, original, _ = with_copy(Block(), device)
    x = torch.randn(5, 3, 32, device=device) * 1e5
    with torch.autocast(device, torch.float16):
        assert error(model(x) - x, original(x) - x) < 0.05


class Shifted(Norm):
    def forward(self, x):
        return (self.normalized(x) * (1.0 + self.weight)).type_as(x)


def variant(base, forward):
    return type("Variant", (base,), {"forward": forward})


def _frozen(self, x):
    with torch.no_grad():
        x = self.normalized(x)
    return self.weight * x


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: Norm.forward(self, x).clamp(-1e4, 1e4),
        lambda self, x: Norm.forward(self, x) * 2,
        lambda self, x: Norm.forward(self, x if self.training else x * 2),
        lambda self, x: Norm.forward(self, x if x.ndim == 3 else x * 2),
        lambda self, x: Norm.forward(self, x.half().float()),
        lambda self, x, gate=None: Norm.forward(self, x if gate is None else x * gate),
        lambda self, x: self.weight * x * (x.pow(2).mean(-2, keepdim=True) + self.epsilon).rsqrt(),
        lambda self, x: (2 + self.weight) * self.normalized(x),
        _frozen,
    ],
)
def test_a_norm_that_differs_is_left_alone(forward):
    report = convert(nn.Sequential(variant(Norm, forward)(), Shifted()))
    assert report.converted == ["1"] and "not that of a plain RMSNorm" in report.left_alone["0"]


class UsesItsInput(Mixer):
    def forward(self, x):
        return self.o(self.q(x) + x)


class Branches(Mixer):
    def forward(self, x):
        y = self.q(x)
        if not self.training:
            y = y + self.k(x).sum()
        return y


class ExactGelu(Mlp):
    def forward(self, x):
        return self.down(F.gelu(self.gate(x)) * self.up(x))


class Swapped(Mlp):
    def forward(self, x):
        return self.down(self.gate(x) * F.gelu(self.up(x), approximate="tanh"))


class InPlace(Mlp):
    def forward(self, x):
        F.relu(gate := self.gate(x), inplace=True)
        return self.down(self.act(gate) * self.up(x))


class Aliased(Mlp):
    def forward(self, x):
        gate = alias = self.gate(x)
        alias += 1
        return self.down(self.act(gate) * self.up(x))


def doubling(base):
    return type("Doubling", (base,), {"__call__": lambda self, x: 2 * base.__call__(self, x)})


class Parallel(Block):
    def forward(self, x):
        h = self.norm1(x)
        x = x + self.mixer(h)
        return x + self.mlp(h)


class Extends(Block):
    def forward(self, x):
        return super().forward(x) + self.mlp(self.norm2(x))


@pytest.mark.parametrize(
    ("make", "fused"),
    [
        (lambda: Block(Shifted), ["q k", "gate up down"]),
        (lambda: Block(lambda: nn.RMSNorm(32)), ["q k", "gate up down"]),
        (lambda: Block(mixer=UsesItsInput, mlp=ExactGelu), ["gate up"]),
        (lambda: Block(mixer=Branches, mlp=Swapped), ["up gate down"]),
        (lambda: Block(mlp=InPlace), ["q k", "gate up"]),
        (lambda: Block(mlp=Aliased), ["q k", "gate up"]),
        (lambda: Block(mixer=doubling(Mixer), mlp=doubling(Mlp)), []),
        (lambda: Block(doubling(Norm)), []),
        (Parallel, []),
        (Extends, []),
    ],
)
def test_variants_are_fused_only_as_far_as_they_agree(make, fused):
    model, original, report = with_copy(make())
    names = [" ".join(name.split(".")[1] for name in own) for own in report.fused.values()]
    assert names == fused and len(report.unfused) == 2 - len(fused)
    assert_alike(model, original)


def test_the_report_says_what_was_left_alone_and_why():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    patched, embedding, tied = nn.Linear(4, 4), nn.Embedding(4, 4), nn.Linear(4, 4)
    patched.forward, tied.weight = torch.relu, embedding.weight
    scalar = Norm()
    scalar.weight = nn.Parameter(torch.ones(1))
    cases = {
        "scalar": (scalar, "not that of a plain RMSNorm"),
        "doubling": (Doubling(4, 4), "forward of its own"),
        "patched": (patched, "has been replaced"),
        "embedding": (embedding, "no counterpart"),
        "tied": (tied, "output head"),
        "classifier": (nn.Linear(4, 4), "output head"),
        "wide": (nn.Linear(4, 4).double(), "float64"),
        "lazy": (nn.LazyLinear(4), "UninitializedParameter"),
        "normed": (nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), "parametrized"),
        "bare": (nn.LayerNorm(4, elementwise_affine=False), "no weight"),
        "image": (nn.LayerNorm((4, 4)), "more than the last dimension"),
        "unwanted": (nn.Linear(4, 4), "filter"),
    }
    model = nn.ModuleDict({name: module for name, (module, _) in cases.items()})
    model.update({"attention": nn.MultiheadAttention(4, 1), "alias": model["unwanted"]})
    report = convert(model, filter=lambda name, module: name != "alias")
    assert not report.converted and "never calls" in report.left_alone["attention.out_proj"]
    for name, (_, reason) in cases.items():
        assert reason in report.left_alone[name] and f"  {name}: " in str(report)
    assert convert(model, head=True).converted == ["tied", "classifier", "unwanted"]
    assert tied.weight is embedding.weight


def test_a_layer_that_only_lends_its_weight_is_left_alone():
    class Borrows(nn.ModuleDict):
        def more(self, x):
            return self.o(x) + self.o.weight.sum()

        def forward(self, x):
            y = F.linear(x.to(self.k.weight.dtype), self.q.weight)
            return self.more(y) * self.o.weight.mean()

    report = convert(Borrows({name: nn.Linear(4, 4) for name in "qko"}))
    assert report.left_alone == {"q": "Borrows uses its weight and never calls it"}


@pytest.mark.filterwarnings("ignore:.*jit.script")
def test_scripted_layers_are_left_alone():
    report = convert(nn.Sequential(torch.jit.script(nn.Linear(4, 4)), nn.Linear(4, 4)))
    assert report.converted == ["1"] and "TorchScript" in report.left_alone["0"]


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("padded", [False, True])
def test_the_encoder_of_torch_nn_runs_in_fp8_in_inference(padded):
    layer = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True)
    model, original, _ = with_copy(nn.TransformerEncoder(layer, 2).eval())
    x, real = torch.randn(2, 5, 32), torch.arange(5) < torch.tensor([[5], [5 - 2 * padded]])
    with torch.no_grad():
        run = lambda m: m(x, src_key_padding_mask=~real if padded else None)[real]  # noqa: E731
        assert error(run(model), run(original)) < 1e-5
        with under("current"):
            assert 1e-3 < error(run(model), run(original)) < 0.1
    assert all(each.linear1.fp8 and each.linear2.fp8 for each in model.layers)


def test_a_bare_layer_and_new_ones_of_a_converted_class():
    layer, original, report = with_copy(nn.Linear(32, 7))
    assert report.converted == ran_in_fp8(layer) == [""]
    assert_alike(layer, original)
    block, _, _ = with_copy(Block())
    assert type(type(block)()) is Block and type(type(layer)(4, 8)) is nn.Linear


def test_a_filter_splits_a_fusion():
    model, original, report = with_copy(Block(), filter=lambda name, _: name != "mixer.k")
    assert "mixer.k reads it" in report.unfused["norm1"] and type(model.mixer.k) is nn.Linear
    assert ran_in_fp8(model) == ["mixer.q", "mixer.o", "mlp.fused"]
    assert_alike(model, original)
    assert not convert(Block(), fuse=False).fused


def test_converting_again_does_only_what_is_left():
    model, original, _ = with_copy(Block(), filter=lambda name, _: name != "mixer.k")
    again = convert(model)
    assert again.converted == ["mixer.k"] and list(again.fused) == ["norm1"]
    kinds, third = [type(m) for m in model.modules()], convert(model)
    assert not (third.converted or third.fused) and kinds == [type(m) for m in model.modules()]
    assert set(third.left_alone.values()) == {"it was converted before"}
    assert_alike(model, original)


def test_parameters_stay_the_ones_that_an_optimizer_has(device):
    model = nn.Sequential(block := Block(), block, Block()).to(device)
    model[2].mlp.up.weight = block.mlp.gate.weight
    block.mixer.k.weight.requires_grad = False
    original = copy.deepcopy(model)
    optimizers = [torch.optim.SGD(each.parameters(), 1e-4) for each in (model, original)]
    before, random = dict(model.named_parameters()), torch.get_rng_state()
    with te.quantized_model_init():
        convert(model)
    assert torch.equal(random, torch.get_rng_state())
    assert [(n, id(p)) for n, p in model.to(device).named_parameters()] == [
        (n, id(p)) for n, p in before.items()
    ]
    for _ in range(2):
        assert_alike(model, original)
        for optimizer in optimizers:
            optimizer.step()


@pytest.mark.parametrize("name", ["norm1", "mixer", "mixer.k", "mlp", "mlp.act", "mlp.down"])
@pytest.mark.parametrize("early", [False, True])
def test_hooks_run(name, early):
    def add_hooks(model):
        part = model.get_submodule(name)
        double = lambda _, args, kwargs: (  # noqa: E731
            tuple(2 * x for x in args),
            {key: 2 * x for key, x in kwargs.items()},
        )
        handles = [part.register_forward_pre_hook(double, with_kwargs=True)]
        return [*handles, part.register_forward_hook(lambda _, args, y: y + 1)]

    model = Block()
    original = copy.deepcopy(model)
    handles = add_hooks(model) if early else []
    assert len(convert(model).fused) == 2 - early
    handles, _ = handles or add_hooks(model), add_hooks(original)
    assert_alike(model, original)
    for handle in handles:
        handle.remove()
    convert(model)
    assert ran_in_fp8(model) == ["mixer.o", "mixer.fused", "mlp.fused"]


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m.mlp, "up", nn.Sequential(m.mlp.up, nn.Tanh())),
        lambda m: setattr(m.mlp.act, "forward", torch.tanh),
        lambda m: setattr(m.mlp, "after", torch.tanh),
        lambda m: setattr(m.mixer.k, "bias", None),
        lambda m: setattr(m.mlp.up, "bias", nn.Parameter(torch.ones(48))),
        lambda m: setattr(m.norm2, "epsilon", 0.5),
        lambda m: nn.utils.parametrize.register_parametrization(m.mixer.q, "weight", nn.Tanh()),
        lambda m: m.mlp.up.register_full_backward_hook(lambda _, dx, dy: (dx[0] * 2,)),
    ],
)
def test_later_changes_take_effect(change):
    model, original, _ = with_copy(Block())
    change(model), change(original)
    assert_alike(model, original)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_changes_nothing(device, reentrant):
    model, _, _ = with_copy(Block(), device)
    twin = copy.deepcopy(model)
    recomputed = under("delayed")(lambda x: checkpoint(twin, x, use_reentrant=reentrant))
    assert_same_run(train(twin, recomputed), train(model, under("delayed")(model)))


def test_state_dicts_have_the_original_keys(device):
    model, original, _ = with_copy(Block(), device)
    train(model, under("delayed")(model))
    assert list(model.state_dict()) == list(original.state_dict())
    original.load_state_dict(model.state_dict())
    assert_alike(model, original)
    model.load_state_dict(Block().to(device).state_dict(), assign=True)
    original.load_state_dict(model.state_dict())
    assert_alike(model, original)


def test_extra_state_and_pickles_resume_bit_for_bit(device):
    model, fresh, _ = with_copy(Block(), device, extra_state=True)
    train(model, under("delayed")(model))
    convert(fresh)
    fresh.load_state_dict(model.state_dict())
    torch.save(model, file := io.BytesIO())
    others = [fresh, torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    want = train(model, under("delayed")(model), [3])
    assert len(scales_of(model)) == 12
    for other in others:
        assert_same_run(train(other, under("delayed")(other), [3]), want)


def test_the_meta_device(device):
    with torch.device("meta"):
        model = Block()
        assert len(convert(model).fused) == 2
    assert model(torch.empty(5, 3, 32, device="meta")).shape == (5, 3, 32)
    model.to_empty(device=device)
    original = Block().to(device)
    for each in (model, original):
        torch.manual_seed(0)
        each.mixer.q.reset_parameters()
    assert torch.equal(model.mixer.q.weight, original.mixer.q.weight)
    assert not hasattr(model.norm1, "reset_parameters")
    model.load_state_dict(original.state_dict())
    assert_alike(model, original)


@pytest.mark.parametrize("failure", ["filter", "answer", "fusion"])
def test_a_failure_leaves_nothing_converted(failure, monkeypatch):
    def snapshot():
        return [(name, type(m), list(vars(m))) for name, m in model.named_modules()]

    def wanted(name, module):
        return {"filter": lambda: 1 / 0, "answer": list}.get(failure, lambda: True)()

    def fuse(block, name, real=fusion.fuse):
        if block is model[1]:
            raise KeyboardInterrupt
        return real(block, name)

    model = nn.Sequential(Block(), Block())
    original, before = copy.deepcopy(model), snapshot()
    monkeypatch.setattr(fusion, "fuse", fuse)
    errors = {"filter": ZeroDivisionError, "answer": TypeError, "fusion": KeyboardInterrupt}
    with pytest.raises(errors[failure]):
        convert(model, filter=lambda name, module: name[0] == "0" or wanted(name, module))
    assert snapshot() == before
    assert_alike(model, original, 1e-30)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": Block}, "model is a type"),
        ({"filter": ["mlp"]}, r"filter is \['mlp'\]"),
        ({"head": "lm_head"}, "head is 'lm_head'"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(TypeError, match=message):
        convert(**{"model": Block(), **arguments})


def test_one_graph(device):
    model, _, _ = with_copy(nn.Sequential(Block(), nn.LayerNorm(32)), device)
    twin = copy.deepcopy(model)
    compiled = torch.compile(twin, fullgraph=True, backend="aot_eager")
    want = train(model, under("delayed")(model), range(2))
    assert_same_run(train(twin, under("delayed")(compiled), range(2)), want)


def test_the_library_does_not_import_transformers():
    sources = Path(te.__file__).parent.rglob("*.py")
    imports = re.compile(r"^\s*(import|from) transformers\b", re.MULTILINE)
    assert not [path for path in sources if imports.search(path.read_text("utf-8"))]


def check_sharding():
    """On each of two ranks."""
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    (whole, late, _), x = with_copy(Block()), torch.randn(5, 3, 32)
    sharded = fully_shard(copy.deepcopy(whole), mesh=mesh)
    got, want = (results(_Under(model, "current"), x) for model in (sharded, whole))
    assert_same_run([*got[:2], *(grad.full_tensor() for grad in got[2:])], want)
    assert sharded.mlp.fused.fp8
    assert "before sharding" in convert(fully_shard(late, mesh=mesh)).left_alone["mlp.up"]
    with pytest.raises(TypeError, match=r"mlp\.up got a DTensor"):
        parallelize_module(whole, mesh, {"mlp.up": ColwiseParallel()})(x)
