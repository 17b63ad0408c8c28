"""Running a CPU kernel on PyTorch's own threads."""

import ctypes
import os
import struct

import torch

from mrope.rotary.internals import torch_library
from mrope.rotary.kernels.cpu.compiler import CFunction

# A kernel's record starts with the functions that give a thread its number and the size of its team.
_ALONE = struct.pack("2q", 0, 0)

# PyTorch's own OpenMP threads are already awake. A second pool would compete with them for the cores, and
# Numba's changes torch.get_num_threads() and kills forked children.
_runtime = torch_library()
_team: bytes | None = None
if _runtime and hasattr(_runtime, "GOMP_parallel"):
    _runtime.GOMP_parallel.argtypes = (ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint)
    _runtime.GOMP_parallel.restype = None
    _functions = (_runtime.omp_get_thread_num, _runtime.omp_get_num_threads)
    _team = struct.pack("2q", *(ctypes.cast(function, ctypes.c_void_p).value for function in _functions))

    def _work_alone() -> None:
        """A forked child has none of its parent's threads, and OpenMP would wait for them for ever."""
        global _team
        _team = None

    os.register_at_fork(after_in_child=_work_alone)


def run(kernel: CFunction, record: bytes, parts: int) -> None:
    """Run `kernel` on work that can be cut into `parts`. The GIL is released meanwhile."""
    if parts > 1 and _runtime and _team and (threads := torch.get_num_threads()) > 1:
        # Always the whole team: OpenMP ends the threads that a smaller one leaves out.
        _runtime.GOMP_parallel(kernel, _team + record, threads, 0)
    else:
        kernel(_ALONE + record)
