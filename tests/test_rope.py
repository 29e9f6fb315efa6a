"""Rotary position embeddings."""

import pytest
import torch
from attention_formulas import assert_same_function, exact, rotated

import transformer_engine.pytorch as te
from transformer_engine.pytorch.attention.rope import (
    apply_fused_qkv_rotary_pos_emb,
    apply_rotary_pos_emb,
)


def integers(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.mark.parametrize("interleaved", [False, True])
def test_table(interleaved):
    table = te.RotaryPositionEmbedding(16, 0.5, rotary_base=100.0, interleaved=interleaved)(5, 3)
    angles = torch.outer(torch.arange(3.0, 8.0), 100.0 ** -torch.tensor([0, 0.25, 0.5, 0.75]))
    expected = angles.repeat_interleave(2, 1) if interleaved else angles.repeat(1, 2)
    torch.testing.assert_close(table.cpu(), expected[:, None, None])


@pytest.mark.parametrize(("length", "divisor"), [(12, 2), (32, 4)])
def test_table_interpolates(length, divisor):
    table = te.RotaryPositionEmbedding(8, 1.0, 2, 8)(length)
    torch.testing.assert_close(table, te.RotaryPositionEmbedding(8)(length) / divisor)


def test_table_keeps_positions_apart_in_bfloat16(device):
    with torch.autocast(device, torch.bfloat16):
        table = te.RotaryPositionEmbedding(8).to(device, torch.bfloat16)(1000)
    assert torch.equal(table[:, 0, 0, 0].cpu(), torch.arange(1000.0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("interleaved", "width"), [(False, 16), (True, 6)])
@pytest.mark.parametrize("starts", [None, [4, 0]])
@pytest.mark.parametrize("tensor_format", ["sbhd", "bshd"])
def test_batch(tensor_format, starts, interleaved, width, dtype, any_backend):
    x = torch.randn(2, 5, 3, 16, device=any_backend, dtype=dtype, requires_grad=True)
    table = torch.randn(9, 1, 1, width)
    swap = (lambda t: t.transpose(0, 1)) if tensor_format == "sbhd" else (lambda t: t)
    positions = starts and integers(starts, any_backend)
    got = apply_rotary_pos_emb(swap(x), table.to(x.device), tensor_format, positions, interleaved)
    (x64,) = exact(x)
    rows = [table[start : start + 5, 0, 0] for start in starts or (0, 0)]
    want = torch.stack([rotated(*pair, interleaved) for pair in zip(x64, rows, strict=True)])
    assert_same_function(swap(got), [x], want, [x64])


def test_packed_with_an_empty_sequence(any_backend):
    x = torch.randn(9, 2, 8, device=any_backend, requires_grad=True)
    table = torch.randn(8, 1, 1, 8)
    offsets, starts = integers([0, 3, 3, 9], x.device), integers([5, 0, 1], x.device)
    got = apply_rotary_pos_emb(x, table.to(x.device), "thd", starts, cu_seqlens=offsets)
    (x64,) = exact(x)
    assert_same_function(got, [x], rotated(x64, table[[5, 6, 7, 1, 2, 3, 4, 5, 6], 0, 0]), [x64])


@pytest.mark.parametrize(("rank", "mine"), [(0, [0, 1, 6, 7]), (1, [2, 3, 4, 5])])
def test_context_parallel_share(rank, mine, device):
    x, table = torch.randn(8, 2, 3, 8, device=device), torch.randn(8, 1, 1, 8, device=device)
    whole, share = apply_rotary_pos_emb(x, table)[mine], {"cp_size": 2, "cp_rank": rank}
    torch.testing.assert_close(apply_rotary_pos_emb(x[mine], table, **share), whole)
    packed, offsets = x[mine].transpose(0, 1).flatten(0, 1), integers([0, 8, 16], device)
    got = apply_rotary_pos_emb(packed, table, "thd", cu_seqlens=offsets, **share)
    torch.testing.assert_close(got, whole.transpose(0, 1).flatten(0, 1))


@pytest.mark.parametrize(
    "view",
    [lambda x: x[..., 1:9], lambda x: x[..., ::2], lambda x: x[:, :1, :, :8].expand(-1, 2, -1, -1)],
    ids=["unaligned", "stepped", "expanded"],
)
def test_views(view, any_backend):
    x = view(torch.randn(4, 2, 3, 16, device=any_backend))
    table = torch.randn(4, 1, 1, 8, device=any_backend)
    assert torch.equal(apply_rotary_pos_emb(x, table), apply_rotary_pos_emb(x.contiguous(), table))


@pytest.mark.parametrize(("tensor_format", "interleaved"), [("sbhd", 0), ("bshd", 1), ("thd", 0)])
def test_fused_qkv(tensor_format, interleaved, any_backend):
    x = torch.randn(2, 3, 2, 32, device=any_backend, requires_grad=True)
    tables = torch.randn(7, 1, 1, 8), torch.randn(7, 1, 1, 4)
    lay_out = {"sbhd": lambda t: t.transpose(0, 1), "thd": lambda t: t.flatten(0, 1)}.get(
        tensor_format, lambda t: t
    )
    got = apply_fused_qkv_rotary_pos_emb(
        lay_out(x),
        *(table.to(x.device) for table in tables),
        [16, 8, 8],
        tensor_format,
        integers([4, 1, 0], x.device),
        bool(interleaved),
        integers([0, 3, 6], x.device) if tensor_format == "thd" else None,
    )
    (x64,) = exact(x)
    q, k, v = (part.reshape(6, -1, 8) for part in x64.split([16, 8, 8], -1))
    for_q, for_k = (table[[4, 5, 6, 1, 2, 3], 0, 0] for table in tables)
    want = torch.cat((rotated(q, for_q, interleaved), rotated(k, for_k, interleaved), v), 1)
    assert [part.shape[-2] for part in got] == [4, 2, 2]
    assert_same_function(torch.cat(got, -2), [x], lay_out(want.unflatten(0, (2, 3))), [x64])


@pytest.mark.parametrize("widths", [[8, 8, 8], [12, 10, 10], [16, 4, 12], [16, 16], [32, 0, 0]])
def test_fused_qkv_refuses_other_splits(widths):
    table = torch.zeros(4, 1, 1, 4)
    with pytest.raises(ValueError, match="qkv_split_arg_list"):
        apply_fused_qkv_rotary_pos_emb(torch.zeros(4, 2, 2, 32), table, table, widths)


def test_fused_qkv_copies_the_values_of_a_single_token(device):
    qkv, table = torch.ones(1, 1, 1, 24, device=device), torch.zeros(1, 1, 1, 8, device=device)
    v = apply_fused_qkv_rotary_pos_emb(qkv, table, table.clone(), [8, 8, 8])[2]
    qkv.zero_()
    assert v.all()


def test_no_tokens(any_backend):
    x = torch.zeros(0, 2, 3, 8, device=any_backend, requires_grad=True)
    apply_rotary_pos_emb(x, torch.zeros(4, 1, 1, 8, device=any_backend)).sum().backward()
    assert x.grad.shape == x.shape


def test_compiles(device):
    x = torch.randn(9, 2, 8, device=device, requires_grad=True)
    table, offsets = torch.randn(8, 1, 1, 8, device=device), integers([0, 3, 9], device)

    def rope(t):
        return apply_rotary_pos_emb(t, table, "thd", cu_seqlens=offsets)

    got = torch.compile(rope, backend="aot_eager", fullgraph=True)(x)
    assert_same_function(got, [x], rope(x), [x])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"tensor_format": "bhsd"}, ValueError, "tensor_format"),
        ({"t": torch.zeros(4, 2, 8)}, ValueError, "t has shape"),
        ({"t": torch.zeros(4, 2, 3, 8).long()}, TypeError, "int64"),
        ({"freqs": torch.zeros(3, 1, 1, 8)}, ValueError, "freqs has 3 positions, but 4"),
        ({"freqs": torch.zeros(4, 8)}, ValueError, "freqs has shape"),
        ({"freqs": torch.zeros(4, 1, 1, 10)}, ValueError, "freqs has width 10"),
        ({"freqs": torch.zeros(4, 1, 1, 8, device="meta")}, ValueError, "freqs is on meta"),
        ({"freqs": torch.zeros(4, 1, 1, 8, requires_grad=True)}, NotImplementedError, "freqs"),
        ({"start_positions": torch.tensor([0, 1])}, ValueError, "but 5 are needed"),
        ({"start_positions": torch.tensor([0])}, ValueError, "start_positions has shape"),
        ({"start_positions": torch.tensor([0, 0, 1])}, ValueError, "start_positions has shape"),
        ({"start_positions": torch.zeros(2)}, TypeError, "start_positions"),
        ({"cu_seqlens": torch.tensor([0, 4])}, ValueError, "cu_seqlens is for"),
        ({"t": torch.zeros(4, 3, 8), "tensor_format": "thd"}, ValueError, "needs cu_seqlens"),
        ({"cp_size": 2, "cp_rank": 2}, ValueError, "cp_rank"),
    ],
)
def test_errors(change, error, message):
    arguments = {"t": torch.zeros(4, 2, 3, 8), "freqs": torch.zeros(4, 1, 1, 8), **change}
    with pytest.raises(error, match=message):
        apply_rotary_pos_emb(**arguments)
