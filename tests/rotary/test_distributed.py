import os
import re
import subprocess
import sys
from pathlib import Path


def on_two_ranks(module):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "-m", module]
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    return subprocess.check_output(
        command, cwd=Path(__file__).parents[2], env=environment, text=True, timeout=300
    )


def test_dtensors_shards_and_fsdp2():
    assert sorted(re.findall(r"rank (\d) passed", on_two_ranks("tests.rotary.two_ranks"))) == ["0", "1"]


def test_the_example():
    moved, apart = map(float, re.findall(r"\d\.\de[-+]\d+", on_two_ranks("examples.sharded_training")))
    assert apart < 1e-6 < 1e-3 < moved
