"""Memory for outputs. On a CPU, faulting fresh pages in costs several times more than filling them.

Every layer asks for the same sizes, so the storages of the last few large outputs are kept, and one is used
again when nobody else holds it. They come from torch's own allocator, so an output is an ordinary tensor.
"""

import ctypes
import mmap
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from mrope.rotary import internals

# Below this, the C library's heap already reuses its pages.
SMALLEST_BYTES = 8 << 20
# But a smaller k beside a large q comes from a heap that such sizes keep trimming.
_SMALLEST_COMPANION_BYTES = 1 << 20
_MOST_KEPT_BYTES = 512 << 20
_HUGE_PAGE_BYTES = 2 << 20
_ON_LINUX = hasattr(mmap, "MADV_HUGEPAGE")


class _Block:
    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.storage = torch.UntypedStorage(nbytes, device="cpu")
        self._references_when_idle = sys.getrefcount(self.storage)
        _ask_for_huge_pages(self.storage.data_ptr(), nbytes)

    def is_idle(self) -> bool:
        """Whether nothing else holds the storage, and its last holder left it as it was."""
        return (
            internals.has_no_tensors(self.storage)
            and sys.getrefcount(self.storage) == self._references_when_idle
            and self.storage.nbytes() == self.nbytes
            and self.storage.resizable()
            and not self.storage.is_shared()
        )


# q, k and their gradients. Its methods are atomic, so threads need no lock, which a fork could leave held.
_pool: deque[_Block] = deque(maxlen=4)


def prepare(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device, largest: int
) -> Callable[[], Tensor]:
    """A function that allocates such a dense tensor. `largest` is the size of the call's largest output."""
    if device.type != "cpu":
        return partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    nbytes = torch.Size(shape).numel() * dtype.itemsize
    if _ON_LINUX and largest >= SMALLEST_BYTES and nbytes >= _SMALLEST_COMPANION_BYTES:
        return partial(_from_pool, shape, strides, dtype, nbytes)
    return partial(internals.empty_on_cpu, shape, strides, dtype)


def _from_pool(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, nbytes: int) -> Tensor:
    block = _take(nbytes) or _Block(nbytes)
    tensor = torch.empty(0, dtype=dtype, device="cpu").set_(block.storage, 0, shape, strides)
    if nbytes <= _MOST_KEPT_BYTES:
        _pool.append(block)
        with suppress(IndexError):  # another thread emptied it
            while sum(kept.nbytes for kept in _pool.copy()) > _MOST_KEPT_BYTES:
                _pool.popleft()
    return tensor


def _take(nbytes: int) -> _Block | None:
    for block in reversed(_pool.copy()):
        if block.nbytes == nbytes and block.is_idle():
            with suppress(ValueError, IndexError, RuntimeError):  # another thread came between
                _pool.remove(block)
                if block.is_idle():  # Or that thread has used it and put it back.
                    return block
    return None


def _ask_for_huge_pages(address: int, nbytes: int) -> None:
    """Each fault then brings in 2 MiB. A system without them refuses, which does no harm."""
    skipped = -address % _HUGE_PAGE_BYTES
    if nbytes - skipped >= _HUGE_PAGE_BYTES:
        _libc.madvise(
            ctypes.c_void_p(address + skipped), ctypes.c_size_t(nbytes - skipped), mmap.MADV_HUGEPAGE
        )


if _ON_LINUX:
    _libc = ctypes.CDLL(None)
