"""FusedAdam and FusedSGD, against torch.optim and against themselves."""

import copy
import io

import pytest
import torch
from torch.nn import Parameter
from training import capturing

import transformer_engine.pytorch as te
from transformer_engine.pytorch.optimizers import FusedAdam, FusedSGD

F32, F16, BF16, FP8 = torch.float32, torch.float16, torch.bfloat16, torch.uint8
E4M3 = te.DType.kFloat8E4M3
MASTER = {"master_weights": True}
REMAINDERS = {**MASTER, "store_param_remainders": True}
STORAGE = {
    "plain": {},
    "master": MASTER,
    "remainders": REMAINDERS,
    "bf16 moments": {**MASTER, "exp_avg_dtype": BF16, "exp_avg_sq_dtype": BF16},
    "scaled": {**MASTER, "master_weight_dtype": F16, "exp_avg_dtype": FP8, "exp_avg_sq_dtype": F16},
}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def parameters(device, *dtypes):
    """For each dtype: over a chunk, misaligned, transposed, strided, a scalar and an empty one."""
    torch.manual_seed(1)
    views = []
    for dtype in dtypes or [F32]:
        a, b, c, d, e = (torch.randn(n).to(device, dtype) for n in (4101, 34, (5, 7), 12, ()))
        views += [a, b[1:], c.T, d[::2], e, a.new_empty(0, 3)]
    return [Parameter(view) for view in views]


def params_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def give_gradients(optimizer, step, scale=1.0, field="grad"):
    """Values that every dtype holds exactly."""
    torch.manual_seed(step)
    for p in params_of(optimizer):
        values = (torch.randint(1, 64, p.shape) - 32.5) / 32 * scale
        setattr(p, field, values.to(p.device, p.dtype if field == "grad" else F32))


def train(optimizer, steps=range(3), **options):
    for step in steps:
        give_gradients(optimizer, step, **options)
        optimizer.step()
    return optimizer


def snapshot(optimizer):
    saved = optimizer.state_dict()
    steps = [int(group.get("step", 0)) for group in saved["param_groups"]]
    values = [p.detach().float().clone() for p in params_of(optimizer)]
    return values, steps, copy.deepcopy(saved["state"])


def assert_identical(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def assert_same_weights(ours, theirs):
    torch.testing.assert_close(params_of(ours), params_of(theirs), rtol=1e-6, atol=1e-6)


def through_a_file(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)


def clones(optimizer):
    return [Parameter(p.detach().clone()) for p in params_of(optimizer)]


KIN = {
    "adamw": (FusedAdam, torch.optim.AdamW, {}, {}),
    "capturable": (FusedAdam, torch.optim.AdamW, {"capturable": True}, {"betas": (0.0, 0.9)}),
    "adam": (FusedAdam, torch.optim.Adam, {"adam_w_mode": False}, {"eps": 0.01}),
    "sgd": (FusedSGD, torch.optim.SGD, {}, {}),
    "dampened": (FusedSGD, torch.optim.SGD, {}, {"momentum": 0.9, "dampening": 0.3}),
    "nesterov": (FusedSGD, torch.optim.SGD, {}, {"momentum": 0.9, "nesterov": True}),
}


@pytest.mark.parametrize("name", KIN)
def test_follows_torch_optim_and_resumes_from_it(name, any_backend):
    fused, kin, own, common = KIN[name]

    def build(kind, params, **options):
        groups = [{"params": params[:2]}, {"params": params[2:], "lr": 0.02}, {"params": []}]
        return kind(groups, lr=0.01, weight_decay=0.1, **common, **options)

    ours = train(build(fused, parameters(any_backend), **own))
    theirs = train(build(kin, parameters(any_backend)))
    assert_same_weights(ours, theirs)
    resumed = build(fused, clones(theirs), **own)
    resumed.load_state_dict(through_a_file(theirs))
    assert_same_weights(train(resumed, [3, 4]), train(theirs, [3, 4]))


def test_a_late_gradient_starts_its_own_momentum(device):
    optimizers = [
        kind(parameters(device), lr=0.1, momentum=0.9, dampening=0.5)
        for kind in (FusedSGD, torch.optim.SGD)
    ]
    for optimizer in optimizers:
        give_gradients(optimizer, 0)
        params_of(optimizer)[0].grad = None
        optimizer.step()
        train(optimizer, [1, 2])
    assert_same_weights(*optimizers)


def test_a_scheduler_moves_a_learning_rate_on_the_device(device):
    optimizers = [FusedAdam(parameters(device), 0.1, capturable=c) for c in (False, True)]
    for optimizer in optimizers:
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(3):
            train(optimizer, [step])
            scheduler.step()
    assert_same_weights(*optimizers)


def test_master_weights_follow_float32_training(any_backend):
    ours = FusedAdam(parameters(any_backend, BF16, F16, F32), use_decoupled_grad=True, **MASTER)
    exact = FusedAdam([Parameter(p.detach().to(F32, copy=True)) for p in params_of(ours)])
    train(ours, field="decoupled_grad"), train(exact)
    for p, want in zip(params_of(ours), params_of(exact), strict=True):
        assert_identical(ours.state[p]["master_param"], want)
        assert_identical(p, want.to(p.dtype))
    ours.zero_grad(set_to_none=False)
    assert not any(p.decoupled_grad.any() for p in params_of(ours))
    ours.zero_grad()
    assert all(p.decoupled_grad is None for p in params_of(ours))


def test_remainders_hold_the_master_weights_exactly(any_backend):
    split, whole = (
        train(FusedAdam(parameters(any_backend, BF16, F16), weight_decay=0.1, **options))
        for options in (REMAINDERS, MASTER)
    )
    assert [split.state[p]["master_param"].dtype for p in params_of(split)[::6]] == [
        torch.int16,
        F32,
    ]
    joined = FusedAdam(params_of(split), **MASTER)
    joined.load_state_dict(split.state_dict())
    assert_identical(snapshot(joined)[2], snapshot(whole)[2])

    resumed = FusedAdam(clones(whole), **REMAINDERS)
    resumed.load_state_dict(whole.state_dict())
    joined = FusedAdam(params_of(resumed), **MASTER)
    joined.load_state_dict(resumed.state_dict())
    torch.testing.assert_close(snapshot(joined)[2], snapshot(whole)[2], rtol=2**-23, atol=0)


def test_remainders_neither_hide_nor_invent_a_nan(any_backend):
    optimizer = train(FusedAdam(parameters(any_backend, BF16)[:1], **REMAINDERS))
    (p,) = params_of(optimizer)
    p.data.zero_()
    p.grad[0] = torch.inf
    optimizer.step()
    assert p[0].isnan() and p[1:].isfinite().all()


@pytest.mark.parametrize(("dtype", "error"), [(BF16, 2**-7), (F16, 2**-10), (FP8, 2**-3)])
def test_narrow_moments_keep_tiny_gradients(dtype, error, device):
    ours = FusedAdam(parameters(device), exp_avg_dtype=dtype, exp_avg_sq_dtype=dtype)
    exact = FusedAdam(parameters(device))
    train(ours, scale=2**-30), train(exact, scale=2**-30)
    p, q = params_of(ours)[0], params_of(exact)[0]
    for name, want in exact.state[q].items():
        assert ours.state[p][name].dtype == dtype
        assert (ours.get_unscaled_state(p, name) - want).norm() < error * want.norm()


@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize("storage", STORAGE)
def test_resumes_bit_for_bit(storage, capturable, device):
    options = {"lr": 0.01, "capturable": capturable, **STORAGE[storage]}
    first = train(FusedAdam(parameters(device, BF16, F32), **options))
    loaded, shared = (FusedAdam(clones(first), **options) for _ in range(2))
    loaded.load_state_dict(through_a_file(first))
    shared.load_state_dict(first.state_dict())
    assert_identical(snapshot(loaded), snapshot(first))
    others = [loaded, shared, copy.deepcopy(first)]
    train(first, [3, 4])
    for other in others:
        assert_identical(snapshot(train(other, [3, 4])), snapshot(first))


def test_loads_the_form_of_nvidias_state(device):
    """Its step is in the group, and it never updates a float32 parameter's master weight."""
    first = train(FusedAdam(parameters(device), **MASTER))
    states = {i: {**s, "master_param": s["exp_avg"] * 0} for i, s in snapshot(first)[2].items()}
    group = {"lr": 1e-3, "bias_correction": True, "betas": (0.9, 0.999), "eps": 1e-8}
    group |= {"weight_decay": 0.0, "step": torch.tensor([3]).int(), "params": list(states)}
    resumed = FusedAdam(clones(first), lr=1.0, **MASTER)
    resumed.load_state_dict({"state": states, "param_groups": [group]})
    assert_identical(snapshot(train(resumed, [3])), snapshot(train(first, [3])))


def test_megatron_can_make_and_move_the_states(device):
    first = train(FusedAdam(parameters(device, BF16), **STORAGE["scaled"]))
    second = FusedAdam(clones(first), **STORAGE["scaled"])
    second.param_groups[0]["step"] = first.param_groups[0]["step"]
    for p, q in zip(params_of(first), params_of(second), strict=True):
        second.initialize_state(q, False)
        assert list(second.state[q]) == ["exp_avg", "exp_avg_sq", "master_param"]
        for name in first.state[p]:
            second.set_scaled_state(q, name, first.get_unscaled_state(p, name))
    assert_identical(snapshot(train(second, [3])), snapshot(train(first, [3])))


QUANTIZERS = {
    "delayed": lambda device: te.Float8Quantizer(*torch.ones(2, 1, device=device), E4M3),
    "current": lambda device: te.Float8CurrentScalingQuantizer(E4M3, device),
    "mxfp8": lambda device: te.MXFP8Quantizer(E4M3),
    "block": lambda device: te.Float8BlockQuantizer(E4M3, rowwise=True, columnwise=True),
}


def fp8_parameter(device, name="current"):
    torch.manual_seed(2)
    return Parameter(QUANTIZERS[name](device)(torch.randn(32, 40).to(device, BF16)))


@pytest.mark.parametrize("name", QUANTIZERS)
def test_fp8_parameters_are_their_masters_quantized(name, device):
    p = fp8_parameter(device, name)
    exact = train(FusedAdam([Parameter(p.detach().dequantize(dtype=F32))], lr=0.1))
    ours = train(FusedAdam([p], lr=0.1, **REMAINDERS))
    master = ours.state[p]["master_param"]
    assert_identical(master, params_of(exact)[0])
    want = QUANTIZERS[name](device)(master)
    assert_identical(
        (p._rowwise_data, p._columnwise_data), (want._rowwise_data, want._columnwise_data)
    )
    assert_identical(p.dequantize(dtype=F32), want.dequantize())
    for kind in (FusedAdam, FusedSGD):
        with pytest.raises(RuntimeError, match="master_weights=True"):
            kind([p], lr=0.1).step()


@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize("storage", ["master", "scaled"])
def test_an_overflow_changes_nothing(storage, capturable, unscale_first, device):
    def build():
        params = [*parameters(device)[:2], fp8_parameter(device)]
        params[2].grad_dtype = None  # so that it takes a float32 gradient
        groups = [{"params": params[:1]}, {"params": params[1:]}, {"params": []}]
        return FusedAdam(groups, capturable=capturable, **STORAGE[storage])

    ours, plain, scaler = build(), build(), torch.amp.GradScaler(device, init_scale=8.0)

    def scaled_step(step, overflow=False):
        give_gradients(ours, step, scaler.scale(torch.ones((), device=device)).item())
        for p in params_of(ours):
            p.grad = p.grad.float()
        if overflow:
            params_of(ours)[1].grad[3] = torch.inf
        if unscale_first:
            scaler.unscale_(ours)
        scaler.step(ours)
        scaler.update()

    scaled_step(0, overflow=True)
    scaled_step(0)
    before = snapshot(ours)
    scaled_step(1, overflow=True)
    assert_identical(snapshot(ours), before)
    scaled_step(1)
    assert_identical(snapshot(ours), snapshot(train(plain, [0, 1])))
    assert_identical(params_of(ours)[0].grad, params_of(plain)[0].grad)
    assert scaler.get_scale() == 2.0


@needs_gpu
@pytest.mark.parametrize("storage", STORAGE)
def test_a_graph_replays_with_new_steps_and_rates(storage):
    eager, graphed = (
        train(FusedAdam(parameters("cuda", BF16), capturable=True, **STORAGE[storage]), [0])
        for _ in range(2)
    )
    graph = torch.cuda.CUDAGraph()
    with capturing(graph):
        graphed.step()
    for lr in (0.1, 0.2):
        for optimizer, step in ((eager, eager.step), (graphed, graph.replay)):
            optimizer.param_groups[0]["lr"].fill_(lr)
            step()
    assert_identical(snapshot(graphed), snapshot(eager))


@pytest.mark.parametrize("kind", [FusedAdam, FusedSGD])
def test_a_bad_gradient_or_checkpoint_changes_nothing(kind, device):
    a, b, *_ = parameters(device)
    optimizer = train(
        kind([{"params": [a]}, {"params": [b]}], 0.1, (0.5, 0.5) if kind is FusedAdam else 0.5)
    )
    before, saved = snapshot(optimizer), through_a_file(optimizer)
    b.grad = b.grad.to_sparse()
    with pytest.raises(RuntimeError, match="sparse"):
        optimizer.step()
    saved["state"] = {0: {k: v + 1 for k, v in saved["state"][0].items()}, 1: saved["state"][0]}
    with pytest.raises(ValueError, match=r"expected its parameter's shape, \[33\]"):
        optimizer.load_state_dict(saved)
    saved["param_groups"][1]["maximize"] = True
    with pytest.raises(RuntimeError, match="maximize"):
        optimizer.load_state_dict(saved)
    assert_identical(snapshot(optimizer), before)


def test_torch_optims_state_is_not_misread():
    theirs = train(torch.optim.Adam(parameters("cpu"), weight_decay=0.1))
    with pytest.raises(ValueError, match="adam_w_mode"):
        FusedAdam(clones(theirs)).load_state_dict(theirs.state_dict())
    theirs.state[params_of(theirs)[0]]["step"] -= 1
    ours = FusedAdam(clones(theirs), adam_w_mode=False)
    with pytest.warns(UserWarning, match=r"\[2, 3\] steps"):
        ours.load_state_dict(theirs.state_dict())
    assert ours.param_groups[0]["step"] == 3


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (FusedAdam, {"amsgrad": True}, "amsgrad"),
        (FusedAdam, {"lr": -1.0}, "lr is -1.0"),
        (FusedAdam, {"lr": torch.ones(2)}, "one element"),
        (FusedAdam, {"betas": (0.9, 1.0)}, "beta is 1.0"),
        (FusedAdam, {"exp_avg_dtype": torch.float64}, "exp_avg_dtype"),
        (FusedAdam, {**MASTER, "master_weight_dtype": BF16}, "master_weight_dtype"),
        (FusedSGD, {}, "lr"),
        (FusedSGD, {"lr": 0.1, "nesterov": True}, "nesterov"),
    ],
)
def test_bad_options_are_refused(kind, options, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        kind(parameters("cpu"), **options)


def test_autograd_notices_a_step_before_its_backward_pass(any_backend):
    p = parameters(any_backend)[0]
    optimizer, loss = FusedAdam([p]), p.square().sum()
    assert optimizer.step(lambda: p.sum().backward() or 7) == 7
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_dtensors_keep_their_placement():
    import torch.distributed as dist
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        plain = train(FusedAdam(parameters("cpu", BF16)[:1], **STORAGE["scaled"]))
        mesh, (whole,) = DeviceMesh("cpu", [0]), params_of(plain)
        p = Parameter(DTensor.from_local(whole.detach().clone(), mesh, [Shard(0)]))
        p.grad = DTensor.from_local(whole.grad, mesh, [Shard(0)])
        sharded = FusedAdam([p], **STORAGE["scaled"])
        sharded.load_state_dict(plain.state_dict())
        sharded.step(), plain.step()
        assert_identical(p.full_tensor(), whole)
        for name, state in sharded.state_dict()["state"][0].items():
            assert state.placements == p.placements
            assert_identical(state.full_tensor(), plain.get_unscaled_state(whole, name))
    finally:
        dist.destroy_process_group()
