"""Running a CPU kernel on PyTorch's own threads."""

import ctypes
import os
import struct
from functools import partial

import torch

from mrope.rotary.internals import torch_library
from mrope.rotary.kernels.cpu.compiler import CFunction

# PyTorch's own OpenMP threads are already awake. A second pool would compete with them for the cores, and
# Numba's changes torch.get_num_threads() and kills forked children.
_runtime = torch_library()
# A kernel's record starts with the functions that give a thread its number and the size of its team.
# They are zero for a thread that works alone.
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


def spread(kernel: CFunction, parts: int) -> CFunction:
    """`kernel` for work that can be cut into `parts`. The GIL is released while it runs."""
    return partial(_run_on_team, kernel) if parts > 1 else kernel


def _run_on_team(kernel: CFunction, record: bytes) -> None:
    if _runtime and _team and (threads := torch.get_num_threads()) > 1:
        # Always the whole team: OpenMP ends the threads that a smaller one leaves out.
        _runtime.GOMP_parallel(kernel, _team + record[len(_team) :], threads, 0)
    else:
        kernel(record)
