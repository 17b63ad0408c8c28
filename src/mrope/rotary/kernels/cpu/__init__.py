"""The CPU backend: picks a kernel variant and packs its arguments."""

import ctypes
import struct

import torch
from torch import Tensor

from mrope.rotary.internals import numba_target
from mrope.rotary.kernels.contract import Job, Launch, Tensors
from mrope.rotary.kernels.cpu import channels, loops, threads
from mrope.rotary.kernels.cpu.compiler import compile_variant

NAME = "numba"
_KINDS = {torch.float32: channels.FLOAT32, torch.bfloat16: channels.BFLOAT16, torch.float16: channels.FLOAT16}
# Less work than this is done sooner than it is handed to another thread.
_ELEMENTS_PER_BLOCK = 2**15
_PAIRS_PER_BLOCK = 2**12
_MAX_BLOCKS = 240
# Smaller inputs are likely to be in a near cache, where prefetching only costs.
_PREFETCHED_BYTES = 4 << 20
# Outputs this large would not stay in the caches. Writing past them spares reading each line first.
_STREAMED_BYTES = 16 << 20
# These pack `loops.ROTATE` and `loops.TABULATE`. x leaves a field at zero.
_SIZES = struct.Struct("18q 8q 3d")
_pack_rotate = struct.Struct(f"16x 5P 56x {_SIZES.size}s").pack
_pack_norm_rotate = struct.Struct(f"16x 7P 40x {_SIZES.size}s").pack
_pack_norm_backward = struct.Struct(f"16x 12P {_SIZES.size}s").pack
_pack_tabulate = struct.Struct("16x 4P 7q d").pack


def supports(dtype: torch.dtype) -> bool:
    """Without F16C, x86 code would convert float16 through a library function that Numba cannot link."""
    triple, _, features = numba_target()
    return dtype != torch.float16 or triple.startswith(("aarch64", "arm64")) or "+f16c" in features


def prepare(job: Job) -> Launch:
    options, dim, weight_kind = job.options, job.width, _KINDS[job.weight_dtype]
    tokens = job.batch * job.seq
    elements = tokens * sum(job.heads) * dim
    blocks = max(1, min(elements // _ELEMENTS_PER_BLOCK, tokens, _MAX_BLOCKS))
    variant = _KINDS[job.dtype], weight_kind, dim, job.pairs, options.adjacent, job.norm, job.backward
    run = threads.spread(compile_variant(loops.rotate, *variant, *options.runs()), blocks)
    nbytes = elements * job.dtype.itemsize
    streams = not job.inplace and nbytes >= _STREAMED_BYTES
    sizes = _SIZES.pack(
        *(stride * job.dtype.itemsize for strides in job.strides for stride in strides),
        *job.heads, tokens, job.seq, job.table_rows, blocks, nbytes >= _PREFETCHED_BYTES, streams,
        -1 if options.inverse or job.backward else 1, options.eps, options.offset,
    )  # fmt: skip

    # Each address is spelled out, because a loop over them would slow a one-token call by a tenth.
    def rotate(inputs: Tensors, outputs: Tensors) -> None:
        q, k, table = inputs
        q_out, k_out = outputs
        record = _pack_rotate(
            q_out.data_ptr(), k_out.data_ptr(), q.data_ptr(), k.data_ptr(), table.data_ptr(), sizes
        )
        run(record)

    def norm_rotate(inputs: Tensors, outputs: Tensors) -> None:
        q, k, table, q_weight, k_weight = inputs
        q_out, k_out = outputs
        record = _pack_norm_rotate(
            q_out.data_ptr(), k_out.data_ptr(), q.data_ptr(), k.data_ptr(), table.data_ptr(),
            q_weight.data_ptr(), k_weight.data_ptr(), sizes,
        )  # fmt: skip
        run(record)

    if not job.backward:
        return norm_rotate if job.norm else rotate
    reduce_weight_grad = compile_variant(loops.reduce_weight_grad, weight_kind, dim)
    zeroed_partials = ctypes.c_float * (blocks * 2 * dim)

    def norm_backward(inputs: Tensors, outputs: Tensors) -> None:
        q_out, k_out, *weight_grads = outputs
        partials = zeroed_partials()
        addresses = map(Tensor.data_ptr, (q_out, k_out, *inputs, *weight_grads))
        record = _pack_norm_backward(*addresses, ctypes.addressof(partials), sizes)
        run(record)
        reduce_weight_grad(record)

    return norm_backward


def tabulate(ids: Tensor, rows: Tensor, rates: Tensor, amplitude: float, table: Tensor) -> None:
    floating = ids.dtype != torch.int64
    if floating:
        ids = ids.double()
    addresses = ids.data_ptr(), rows.data_ptr(), rates.data_ptr(), table.data_ptr()
    run = threads.spread(compile_variant(loops.tabulate, floating), table.numel() // (2 * _PAIRS_PER_BLOCK))
    run(_pack_tabulate(*addresses, *ids.stride(), *ids.shape, rates.shape[0], amplitude))
