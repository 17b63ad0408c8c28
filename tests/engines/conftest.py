"""These tests need vLLM, and mrope installed beside it. `make test-engines` sets that up."""

import os
from functools import cache
from importlib.util import find_spec

import pytest

if find_spec("vllm") is None:
    collect_ignore_glob = ["test_*.py"]
else:
    os.environ.update(
        VLLM_TARGET_DEVICE="cpu", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_NO_USAGE_STATS="1"
    )
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # vLLM then accepts a Triton that finds no device.


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Call it with a family and the name of a scheme for a checkpoint's folder. Leave the folder as it is."""
    from tests.engines.checkpoints import save

    return cache(lambda family, scheme: save(family, scheme, tmp_path_factory.mktemp(family)))


@pytest.fixture
def store(tmp_path_factory):
    return tmp_path_factory.getbasetemp() / "process-group"
