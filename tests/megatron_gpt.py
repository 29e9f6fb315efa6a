"""A tiny GPT under unmodified Megatron-core on the CPU: its data-parallel wrapper, schedule,
optimizer and checkpoints. Weights and batches come from seeds, whatever the number of ranks."""

import functools
import heapq
import io
import logging
import sys
import typing
import zlib
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import typing_extensions

VOCAB, SEQ, BATCH, MICROBATCHES = 256, 64, 2, 2
TEXT = torch.tensor(list(heapq.__about__.encode()))
FP8_STATE = ("scale_fwd", "amax_history_fwd", "scale_bwd", "amax_history_bwd")


def shim_megatron_cuda_calls_for_cpu():
    """Redirect Megatron's hard-coded CUDA calls to the CPU.

    Only calls made from Megatron's own modules change, so a CUDA call inside
    `transformer_engine` still fails as it would for any other CPU user.
    """

    def patch(owner, name, substitute):
        real = getattr(owner, name)

        @functools.wraps(real)
        def call(*args, **kwargs):
            if sys._getframe(1).f_globals.get("__name__", "").startswith("megatron."):
                return substitute(real, *args, **kwargs)
            return real(*args, **kwargs)

        setattr(owner, name, call)

    def on_cpu(real, *args, **kwargs):
        if str(kwargs.get("device")) == "cuda":
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        return real(*args, **kwargs)

    from megatron.core.models.common.embeddings import rotary_pos_embedding
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import token_dispatcher

    for factory in ("tensor", "zeros", "arange"):
        patch(torch, factory, on_cpu)
    patch(torch.cuda, "current_device", lambda _: "cpu")
    patch(torch.cuda, "is_current_stream_capturing", lambda _: False)
    # torch.device is a type, so it is replaced for the one module that gives it an index.
    cpu_only = {"device": lambda *_: torch.device("cpu")}
    rotary_pos_embedding.torch = SimpleNamespace(**vars(torch) | cpu_only)
    for name in ("synchronize", "current_stream", "stream", "Stream", "get_rng_state"):
        patch(torch.cuda, name, lambda *_: mock.MagicMock())
    token_dispatcher.MoEAlltoAllTokenDispatcher.cuda_dtoh_stream = mock.MagicMock()
    # It turns the sizes of an all-to-all into NumPy's only on their way from a GPU.
    token_dispatcher.maybe_move_tensor_to_cpu = lambda x, as_numpy=False, **_: (
        x.numpy() if as_numpy and torch.is_tensor(x) else x
    )
    patch(torch.Tensor, "cuda", lambda _, tensor, **options: tensor)
    patch(torch.Tensor, "record_stream", lambda *_: None)
    # The optimizer recognises parameters by their CUDA type names.
    patch(
        torch.Tensor,
        "type",
        lambda real, t, *a: real(t, *a) if a else real(t).replace(".", ".cuda."),
    )
    # The generator tracker is left without effect: weights are seeded below, dropout is off.
    logging.getLogger(random.__name__).setLevel(logging.ERROR)
    random._get_cuda_rng_state = random._set_cuda_rng_state = lambda *a, **k: None


def build(fp8, moe, seed, **switches):
    """Return the wrapped model and its optimizer. `switches` choose Megatron's uses of `ops`."""
    from megatron.core import parallel_state
    from megatron.core.distributed import (
        DistributedDataParallel,
        DistributedDataParallelConfig,
        finalize_model_grads,
    )
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.module import Float16Module

    tp = parallel_state.get_tensor_model_parallel_world_size()
    options = dict(switches)
    if moe:
        options.update(
            num_moe_experts=4,
            moe_ffn_hidden_size=128,
            moe_router_topk=2,
            moe_router_dtype="fp32",
            moe_aux_loss_coeff=0.01,
            moe_token_dispatcher_type="alltoall",
            moe_grouped_gemm=True,
            moe_permute_fusion=True,
        )
    if fp8 != "none":
        options.update(
            fp8="hybrid" if fp8 in ("delayed", "tensorwise") else "e4m3",
            fp8_recipe=fp8,
            fp8_amax_history_len=16,
            fp8_amax_compute_algo="max",
        )
    config = TransformerConfig(
        num_layers=2,
        hidden_size=128,
        ffn_hidden_size=256,
        num_attention_heads=4,
        num_query_groups=2,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=True,
        params_dtype=torch.bfloat16,
        tensor_model_parallel_size=tp,
        sequence_parallel=tp > 1,
        context_parallel_size=parallel_state.get_context_parallel_world_size(),
        expert_model_parallel_size=parallel_state.get_expert_model_parallel_world_size(),
        pipeline_model_parallel_size=parallel_state.get_pipeline_model_parallel_world_size(),
        pipeline_dtype=torch.bfloat16,
        apply_rope_fusion=True,
        transformer_impl="transformer_engine",
        finalize_model_grads_func=finalize_model_grads,
        **options,
    )
    experts = config.num_moe_experts
    spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
        experts,
        moe,
        use_te_op_fuser=config.use_transformer_engine_op_fuser,
        use_te_activation_func=config.use_te_activation_func,
    )
    ends = {
        "pre_process": parallel_state.is_pipeline_first_stage(),
        "post_process": parallel_state.is_pipeline_last_stage(),
    }
    gpt = GPTModel(config, spec, VOCAB, SEQ, position_embedding_type="rope", **ends)
    # Real runs accumulate into `main_grad`. The config switch would also demand Apex for
    # the output layer, so it is turned on for the Transformer Engine layers alone.
    for module in gpt.modules():
        if hasattr(module, "fuse_wgrad_accumulation"):
            module.fuse_wgrad_accumulation = True
    seed_weights(gpt, seed)

    ddp = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
    model = DistributedDataParallel(config, ddp, Float16Module(config, gpt))
    adam = OptimizerConfig(lr=2e-3, clip_grad=1.0, bf16=True, params_dtype=torch.bfloat16)
    optimizer = get_megatron_optimizer(adam, [model], use_gloo_process_groups=False)
    return model, optimizer


def sharded_state(gpt):
    from megatron.core import parallel_state

    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    return dict(gpt.sharded_state_dict(metadata={"dp_cp_group": group}))


def seed_weights(gpt, seed):
    """Fill each matrix from its checkpoint key."""
    from megatron.core.dist_checkpointing.dict_utils import nested_values
    from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories

    with torch.no_grad():
        state = sharded_state(gpt)
        apply_factories(state)
        for shard in nested_values(state):
            if isinstance(shard, ShardedTensor) and shard.data.ndim == 2:
                generator = torch.Generator().manual_seed(seed + zlib.crc32(shard.key.encode()))
                whole = 0.02 * torch.randn(shard.global_shape, generator=generator)
                *layer, row, column = shard.global_offset
                rows, columns = shard.data.shape
                shard.data.copy_(whole[tuple(layer)][row:, column:][:rows, :columns])


def train_step(model, optimizer, text, step):
    from megatron.core import parallel_state
    from megatron.core.pipeline_parallel import get_forward_backward_func

    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(len(text) - SEQ, (MICROBATCHES, BATCH, 1), generator=generator)
    batches = text[(starts + torch.arange(SEQ + 1))]
    group = parallel_state.get_context_parallel_group()
    chunks = torch.arange(SEQ).view(2 * group.size(), -1)
    own = chunks[[group.rank(), -1 - group.rank()]].flatten()
    positions, future = own.expand(BATCH, -1), (torch.arange(SEQ) > own[:, None])[None, None]

    def reduce(token_losses):
        loss = token_losses.float().mean()
        total = loss.detach().clone()
        dist.all_reduce(total, group=group)
        return loss, {"loss": total.item() / group.size()}

    def forward(data, chunk):
        rows = next(data)
        tokens, labels = rows[:, own], rows[:, own + 1]
        return chunk(tokens, positions, future, labels=labels), reduce

    model.zero_grad_buffer()
    optimizer.zero_grad()
    results = get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=iter(batches),
        model=[model],
        num_microbatches=MICROBATCHES,
        seq_length=SEQ,
        micro_batch_size=BATCH,
        forward_only=False,
    )
    assert optimizer.step()[0], f"the optimizer skipped step {step}"
    loss = torch.tensor(sum(result["loss"] for result in results) / MICROBATCHES)
    dist.all_reduce(loss, group=parallel_state.get_pipeline_model_parallel_group())  # the last's
    return loss.item()


def snapshot(gpt):
    """Copy the weights and the linear layers' delayed-scaling state."""
    from megatron.core.safe_globals import SafeUnpickler

    values = {name: p.detach().cpu().clone() for name, p in gpt.named_parameters()}
    for name, blob in gpt.state_dict().items():
        if name.endswith("_extra_state") and ".linear_" in name and blob is not None and len(blob):
            state = SafeUnpickler(io.BytesIO(blob.cpu().numpy().tobytes())).load()
            values.update({f"{name}.{key}": state[key] for key in FP8_STATE if key in state})
    return values


def checkpoint_state(model, optimizer, loading):
    state = {"model": sharded_state(model.module.module)}
    state["optimizer"] = optimizer.sharded_state_dict(state, is_loading=loading)
    return state


def start():
    if not hasattr(typing, "override"):  # Megatron is written for Python 3.12
        typing.override = typing_extensions.override
    torch.compiler.set_stance("force_eager")  # its own fusions are not under test
    shim_megatron_cuda_calls_for_cpu()
    from megatron.core.extensions.transformer_engine import HAVE_TE

    assert HAVE_TE
    divide(tensor_model_parallel_size=dist.get_world_size())


def divide(**sizes):
    from megatron.core import parallel_state
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(**sizes, create_gloo_process_groups=False)
    model_parallel_cuda_manual_seed(0)


def train(fp8, moe, steps, folder=None):
    """The losses. With a folder, a new model then goes on from a checkpoint as this one does."""
    from megatron.core import dist_checkpointing

    model, optimizer = build(fp8, moe, seed=0)
    losses = [train_step(model, optimizer, TEXT, step) for step in range(steps)]
    layers = [m for m in model.modules() if hasattr(m, "fuse_wgrad_accumulation")]
    assert {layer.fp8 for layer in layers} == {fp8 != "none"}
    if folder is None:
        return losses

    saved = snapshot(model.module.module)
    assert any(name.endswith("scale_fwd") for name in saved) == (fp8 == "delayed")
    dist_checkpointing.save(checkpoint_state(model, optimizer, loading=False), folder)
    expected = train_step(model, optimizer, TEXT, steps)
    model, optimizer = build(fp8, moe, seed=1)
    state = dist_checkpointing.load(checkpoint_state(model, optimizer, loading=True), folder)
    missing, unexpected = model.module.module.load_state_dict(state["model"], strict=False)
    assert not missing + unexpected
    optimizer.load_state_dict(state["optimizer"])
    torch.testing.assert_close(snapshot(model.module.module), saved, rtol=0, atol=0)
    assert train_step(model, optimizer, TEXT, steps) == expected
    return losses


def check_resuming_with_all_experts(folder):
    """Each of two ranks saves its half of the experts, and then loads them all."""
    from megatron.core import dist_checkpointing

    divide(expert_model_parallel_size=2)
    model, optimizer = build("delayed", True, seed=0)
    train_step(model, optimizer, TEXT, 0)
    halves = [None, None]
    dist.all_gather_object(halves, snapshot(model.module.module))
    dist_checkpointing.save(sharded_state(model.module.module), folder)
    divide()
    gpt = build("delayed", True, seed=1)[0].module.module
    gpt.load_state_dict(dist_checkpointing.load(sharded_state(gpt), folder), strict=False)
    found = {k: v for k, v in snapshot(gpt).items() if "experts" in k and "_extra_state" in k}
    assert len(found) == 16
    for key, slots in found.items():
        assert torch.equal(slots, torch.cat([half[key] for half in halves], -1)), key


def check_operations():
    """Megatron's fused MLP, activation and residual norm give what its modules do."""
    from megatron.core.extensions.transformer_engine import TEFusedResidualRMSNorm

    runs = []
    for switch in (None, "use_transformer_engine_op_fuser", "use_te_activation_func"):
        model, optimizer = build("delayed", False, 0, **({switch: True} if switch else {}))
        runs.append([train_step(model, optimizer, TEXT, step) for step in range(2)])
        mlp = model.module.module.decoder.layers[0].mlp
        assert bool(getattr(mlp, "_fused_impl", None)) == ("fuser" in str(switch))
        assert isinstance(mlp.activation_func, torch.nn.Module) == ("activation" in str(switch))
        torch.testing.assert_close(runs[-1], runs[0], rtol=1e-3, atol=0)

    x = torch.randn(3, 8)
    y, residual = TEFusedResidualRMSNorm(8)(x)
    torch.testing.assert_close((y, residual), (torch.rms_norm(x, [8], eps=1e-5), x))
