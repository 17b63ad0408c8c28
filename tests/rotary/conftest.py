import os
from collections import defaultdict
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from mrope.rotary import eager, kernels


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def triton_installed():
    if not find_spec("triton"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Triton is not installed")


@pytest.fixture
def fresh_plans(monkeypatch):
    """For a test that changes which backend serves a device."""
    monkeypatch.setattr(eager, "_plans", {})
    monkeypatch.setattr(eager, "_latest", defaultdict(dict))
    monkeypatch.setattr(kernels.fallback, "_given_up", set())


@pytest.fixture(params=["reference", "numba", "triton"])
def device(request, monkeypatch, fresh_plans):
    """Put every rotation on one backend, and give the device that its tensors must be on."""
    if request.param == "reference":
        monkeypatch.setattr(kernels, "select", lambda device, dtype: None)
    if request.param == "triton":
        request.getfixturevalue("triton_installed")
        if torch.cuda.is_available():
            assert kernels.select(torch.device("cuda", 0), torch.float32).NAME == "triton"
            return torch.device("cuda", 0)
        interpret_triton(monkeypatch)
    if request.param == "numba":
        assert kernels.select(torch.device("cpu"), torch.float32).NAME == "numba"
    return torch.device("cpu")


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def real_device(request):
    return torch.device(request.param)


def interpret_triton(monkeypatch):
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    from mrope.rotary.kernels import gpu

    stock_cast = InterpreterBuilder.cast_impl

    def cast(builder, source, target):
        """The interpreter truncates to bfloat16, where a GPU rounds to nearest."""
        if (source.dtype.scalar, target.scalar) != (tl.float32, tl.bfloat16):
            return stock_cast(builder, source, target)
        rounded = torch.tensor(source.data).bfloat16().view(torch.int16)
        return TensorHandle(rounded.numpy().view(np.uint16), target.scalar)

    monkeypatch.setattr(InterpreterBuilder, "cast_impl", cast)
    monkeypatch.setattr(kernels, "_load", lambda device, dtype: None if dtype == torch.float64 else gpu)
    # Few enough that small inputs send each program round its loop.
    monkeypatch.setattr(gpu.launches, "count_processors", lambda device: 2)
