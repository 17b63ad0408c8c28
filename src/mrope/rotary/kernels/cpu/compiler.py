"""Compiling a kernel variant to a C function, through Numba's disk cache."""

import ctypes
import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba

from mrope.rotary.internals import numba_target
from mrope.rotary.kernels.cpu import channels, loops, simd

CFunction = Callable[[bytes], None]
_PROTOTYPE = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
# Machine code lives as long as its Numba object does.
_loaded: list[Any] = []


@cache
def compile_variant(make_source: Callable[..., loops.Source], *constants: int) -> CFunction:
    source = make_source(*constants)
    # Numba names cache files and symbols after the function, and watches only the file that defines it.
    # Under one name, two processes that saved different variants at once could each load the other's.
    helpers = b"".join(Path(str(module.__file__)).read_bytes() for module in (simd, channels))
    identity = hashlib.sha256(helpers + repr((constants, numba_target())).encode()).hexdigest()[:24]
    source.__name__ = source.__qualname__ = f"{make_source.__name__}_{identity}"
    try:
        compiled = _compile(source, cache=True)
    except Exception:  # no folder is writable, or a cache file is damaged; a real fault is raised again here
        compiled = _compile(source, cache=False)
    _loaded.append(compiled)
    return _PROTOTYPE(compiled.address)


def _compile(source: loops.Source, cache: bool) -> Any:
    return numba.cfunc(numba.void(numba.intp), cache=cache, error_model="numpy", boundscheck=False)(source)
