"""The XLA FFI binding. `make sanitize` runs this too."""

import ctypes
import functools
import random
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import ShapeDtypeStruct
from jax_fixtures import BACKENDS, jit, running_on

from transformer_engine import _native
from transformer_engine.common._formats import Scaling
from transformer_engine.common._op_table import ALL_OPS, OPS
from transformer_engine.jax._backend import ffi
from transformer_engine.pytorch._selftest.op_cases import operands_for
from transformer_engine.pytorch._selftest.op_comparison import ALIGNED, check

REFUSED = (ValueError, jax.errors.JaxRuntimeError)  # by how the call was dispatched


@pytest.fixture(autouse=True)
def _kernels():
    if "native" not in BACKENDS:
        pytest.skip("the core was built for a GPU that JAX does not see")
    with running_on("native"):
        yield


def to_jax(tensor):
    if tensor.dtype == torch.int64:
        return tensor.numpy().view(np.uint32).reshape(*tensor.shape, 2)
    dtype = jnp.dtype(str(tensor.dtype).removeprefix("torch."))
    return tensor.float().numpy().astype(dtype) if tensor.is_floating_point() else tensor.numpy()


def through_ffi(op, *operands):
    """As a back end of the PyTorch side."""
    values = (value[0] if isinstance(value, list) else value for value in operands)
    named = dict(zip((spec.name for spec in op.operands), values))
    arrays = {name: to_jax(x) for name, x in named.items() if isinstance(x, torch.Tensor)}
    results = jit(lambda arrays: ffi.call(op.name, **named | arrays))(arrays)
    for name, result in results.items():
        named[name].copy_(torch.tensor(np.asarray(result, np.float32)))


@pytest.mark.parametrize("name", OPS)
def test_handler_equals_the_pytorch_reference(name):
    op, pick = OPS[name], random.Random(name).choice
    ops = SimpleNamespace(
        **{key: functools.partial(through_ffi, each) for key, each in OPS.items()}
    )
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        check(ops, op, [operands_for(op, pick, dtype)], "cpu", ALIGNED)


def test_a_view_reads_a_part_and_repeats_it():
    packed = jnp.arange(2 * 3 * 4, dtype=jnp.float32).reshape(2, 3, 4)
    shape = (2, 5, 1, 1, 4)

    def copy(offset):
        x = ffi.View(packed, shape, (12, 0, 0, 0, 1), offset)
        out = ShapeDtypeStruct(shape, jnp.float32)
        return np.asarray(ffi.call("rope", x=x, out=out, angles=jnp.zeros((2, 4)))["out"])

    np.testing.assert_array_equal(copy(4), np.broadcast_to(packed[:, 1, None, None, None], shape))
    with pytest.raises(REFUSED, match="rope: x reaches element 24 of 24"):
        copy(9)


BYTES, FLOATS = np.zeros((16, 16), np.uint8), np.zeros((16, 16), np.float32)
GROUPED = {"a": FLOATS, "b": FLOATS[None], "out": FLOATS}


@pytest.mark.parametrize(
    ("op", "operands", "message"),
    [
        ("transpose", {"data": BYTES[:3], "data_t": BYTES}, r"data_t has shape \[16, 16\]"),
        ("transpose", {"data": FLOATS, "data_t": BYTES}, "data is float32, expected uint8"),
        ("transpose", {"data_t": BYTES}, "data is required"),
        ("quantize", {"x": FLOATS, "out": FLOATS, "scaling": 9}, "scaling is 9"),
        ("quantize", {"x": FLOATS, "out": FLOATS, "scaling": Scaling.TENSOR}, "a scaling needs"),
        ("grouped_gemm", GROUPED | {"bounds": np.int32([[0, 17]])}, "a group has rows 0 to 17"),
        ("grouped_gemm", GROUPED | {"bounds": np.int32([[-1, 3]])}, "a group has rows -1 to 3"),
        ("grouped_gemm", GROUPED | {"bounds": np.int32([[0, 1], [1, 2]])}, "b has shape"),
    ],
)
def test_errors_become_exceptions(op, operands, message):
    with pytest.raises(REFUSED, match=f"{op}: {message}"):
        jax.block_until_ready(ffi.call(op, **operands))


def test_an_unknown_operand_is_refused():
    with pytest.raises(TypeError, match="transpose has no operand 'dta'"):
        ffi.call("transpose", dta=BYTES)


def traits(capsule):
    """Ask a handler what it is, as XLA does. See csrc/bindings/xla_abi.h."""
    address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )(capsule, None)
    metadata = (ctypes.c_uint32 * 12)()
    extension = (ctypes.c_size_t * 4)(32, 1, 0, ctypes.addressof(metadata))
    frame = (ctypes.c_size_t * 32)(256, ctypes.addressof(extension))
    assert ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(address)(frame) is None
    assert metadata[6:8] == [0, 1]  # the version that every JAX from 0.8 on accepts
    return metadata[8]


def test_no_vendors_library_but_cublaslt_may_be_captured():
    handlers = _native.xla_handlers()
    assert set(handlers) == {*ALL_OPS, "gemm_with", "grouped_gemm"}
    capturable = {name for name, stages in handlers.items() if traits(stages["execute"])}
    assert capturable == ({*OPS, "gemm_with"} if _native.platform == "cuda" else {*OPS} - {"gemm"})
