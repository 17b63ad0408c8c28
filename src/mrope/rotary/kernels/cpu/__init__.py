"""The CPU backend: picks a kernel variant and packs its arguments."""

import ctypes
import struct

import torch
from torch import Tensor

from mrope.rotary.internals import numba_target
from mrope.rotary.kernels.contract import Job, Launch, Tensors
from mrope.rotary.kernels.cpu import host, loops, simd
from mrope.rotary.kernels.cpu.compiler import compile_variant

NAME = "numba"
_KINDS = {torch.float32: simd.FLOAT32, torch.bfloat16: simd.BFLOAT16, torch.float16: simd.FLOAT16}
# Less work than this is done sooner than it is handed to another thread.
_ELEMENTS_PER_BLOCK = 2**15
_PAIRS_PER_BLOCK = 2**12
_MAX_BLOCKS = 240
# The addresses in `loops.ROTATE`, by the number of inputs; x marks those that a job lacks.
_ADDRESSES = {3: struct.Struct("3q 32x 2q 24x"), 5: struct.Struct("5q 16x 2q 24x"), 7: struct.Struct("12q")}


def supports(dtype: torch.dtype) -> bool:
    """Without F16C, x86 code would convert float16 through a library function that Numba cannot link."""
    triple, _, features = numba_target()
    return dtype != torch.float16 or triple.startswith(("aarch64", "arm64")) or "+f16c" in features


def prepare(job: Job) -> Launch:
    how, dim, norm = job.how, job.width, job.weight_dtype is not None
    weight_kind = _KINDS[job.weight_dtype or job.dtype]
    variant = _KINDS[job.dtype], weight_kind, dim, job.pairs, how.adjacent, norm, job.backward, *how.runs()
    rotate = compile_variant(loops.rotate, *variant)

    tokens = job.batch * job.seq
    elements = tokens * sum(job.heads) * dim
    blocks = max(1, min(elements // _ELEMENTS_PER_BLOCK, tokens, _MAX_BLOCKS))
    strides = [stride * job.dtype.itemsize for strides in job.strides for stride in strides]
    sizes = struct.pack(
        "18q 6q 3d",
        *strides, *[0] * (18 - len(strides)),
        *job.heads, tokens, job.seq, job.table_rows, blocks,
        -1 if how.inverse else 1, how.eps, how.offset,
    )  # fmt: skip
    pack = _ADDRESSES[7 if job.backward else 5 if norm else 3].pack
    address = Tensor.data_ptr

    def launch(inputs: Tensors, outputs: Tensors, *shares: int) -> bytes:
        record = pack(*map(address, inputs + outputs), *shares) + sizes
        host.run(rotate, record, blocks)
        return record

    if not job.backward:
        return launch
    add_shares = compile_variant(loops.add_shares, weight_kind, dim)
    zeroed_shares = ctypes.c_float * (blocks * 2 * dim)

    def launch_backward(inputs: Tensors, outputs: Tensors) -> None:
        shares = zeroed_shares()
        host.run(add_shares, launch(inputs, outputs, ctypes.addressof(shares)), 1)

    return launch_backward


def tabulate(ids: Tensor, rates: Tensor, amplitude: float, table: Tensor) -> None:
    floating = ids.dtype != torch.int64
    if floating:
        ids = ids.double()
    addresses = ids.data_ptr(), rates.data_ptr(), table.data_ptr()
    record = struct.pack("10q d", *addresses, *ids.stride(), *ids.shape, rates.shape[1], amplitude)
    host.run(compile_variant(loops.tabulate, floating), record, table.numel() // (2 * _PAIRS_PER_BLOCK))
