"""Memory for large CPU outputs. Faulting fresh pages in costs several times more than filling them.

Every layer asks for the same sizes, so the last few blocks that were let go are kept for the next call.
"""

import math
import mmap
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

# Below this, the C library's heap already reuses its pages.
SMALLEST_BYTES = 8 << 20
# But a smaller k beside a large q comes from a heap that such sizes keep trimming.
_SMALLEST_COMPANION_BYTES = 1 << 20
# From here, an idle block is marked as free, and the system takes it back when it needs the memory.
_MARKED_BYTES = 32 << 20
_LARGEST_KEPT_BYTES = 512 << 20
_HUGE_PAGE_BYTES = 2 << 20
_ON_LINUX = hasattr(mmap, "MADV_HUGEPAGE")
# A Python built against old headers, such as conda-forge's, lacks the name. Linux has had it since 4.5.
_MADV_FREE = getattr(mmap, "MADV_FREE", 8)
# q, k and their gradients. Its methods are atomic, so threads and finalizers need no lock.
_idle: deque[mmap.mmap] = deque(maxlen=4)


def serves(device: torch.device, nbytes: int) -> bool:
    return nbytes >= SMALLEST_BYTES and _ON_LINUX and device.type == "cpu"


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    count = math.prod(shape)
    block = _take(count * dtype.itemsize)
    # The tensor's storage alone holds the lease, so the block returns only when its last view has gone.
    lease = memoryview(block)
    weakref.finalize(lease, _give_back, block).atexit = False
    return torch.frombuffer(lease, dtype=dtype, count=count).resize_(shape)


def empty_like(x: Tensor) -> Tensor:
    """For q or k, in a call where this module `serves` one of them."""
    if x.nbytes < _SMALLEST_COMPANION_BYTES:
        return torch.empty_like(x)
    return empty(x.shape, x.dtype).as_strided_(x.shape, torch.empty_like(x, device="meta").stride())


def _take(nbytes: int) -> mmap.mmap:
    size = -(-nbytes // _HUGE_PAGE_BYTES) * _HUGE_PAGE_BYTES
    for block in reversed(_idle.copy()):
        if len(block) == size:
            with suppress(ValueError, IndexError, RuntimeError):  # another thread came between
                _idle.remove(block)
                return block
    try:
        block = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise torch.OutOfMemoryError(f"could not allocate {nbytes:,} bytes: {error}") from None
    with suppress(OSError):  # a kernel without huge pages
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _give_back(block: mmap.mmap) -> None:
    if len(block) <= _LARGEST_KEPT_BYTES:
        with suppress(OSError):  # a block that the system could not take back is not kept
            if len(block) >= _MARKED_BYTES:
                block.madvise(_MADV_FREE)
            _idle.append(block)
