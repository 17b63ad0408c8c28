"""Compile and launch what the public call would, for a GPU that need not be there, and print a JSON report.

It runs as a process of its own, because the compiler and the interpreter cannot share one.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from mrope import Rope, Spec
from mrope.rotary import internals, kernels
from mrope.rotary.kernels import gpu
from tests.rotary.oracle import QWEN3_VL, make, make_norm

STREAM = 7
TOKENS = ((2, 5), (1, 1), (16, 1), (1, 16))
CASES = {
    "qwen3-vl": (QWEN3_VL, (32, 8), torch.bfloat16, True),
    "qwen2.5-vl": (QWEN3_VL, (28, 4), torch.float16, False),
    "qwen3.5": (Spec.interleaved(256, (11, 11, 10), rotary_dim=64), (24, 4), torch.bfloat16, True),
    "glm": (
        Spec.chunked(128, (8, 12, 12), pairing="adjacent", rotary_dim=64),
        (32, 2),
        torch.bfloat16,
        False,
    ),
    "by-head": (Spec.by_head(128, "tthhhwww"), (32, 8), torch.bfloat16, True),
    "plain-64": (Spec.plain(64), (9, 3), torch.float32, False),
    "vision-80": (Spec.axial(80), (16, 16), torch.bfloat16, False),
    "vision-72": (Spec.axial(72), (16, 16), torch.bfloat16, False),
}


class AbsentCard:
    """Triton's driver, but launches are only noted. Triton itself still binds, specialises and compiles."""

    def __init__(self, arch):
        self.launches = []
        self.get_current_target = lambda: GPUTarget("cuda", arch, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: STREAM
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 2**16},
            load_binary=lambda name, binary, shared, device: (1, hash(binary), 0, 0, 1024),
            unload_module=lambda module: None,
        )

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, function, packed, described, on_enter, on_exit, *arguments):
            # Like the real launcher, it takes every argument and then drops the constant ones.
            typed = zip(source.signature.values(), arguments, strict=True)
            values = [value for kind, value in typed if kind != "constexpr"]
            values = [value.data_ptr() if isinstance(value, torch.Tensor) else value for value in values]
            self.launches.append((x, y, z, stream, function, values))

        return launch


def launch_twice(card, kernel, tensors):
    """The first launch goes through Triton and the second past it. The card must not see a difference."""
    kernel._compiled = None
    kernel(*tensors)
    with patch.object(kernel, "source", None):
        kernel(*tensors)
    return card.launches[-1] == card.launches[-2]


def describe(kernel, tensors, card):
    compiled = kernel.source.warmup(*tensors, *kernel.arguments, grid=(1,), **kernel.options)
    ptx = compiled.asm["ptx"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cubin").write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "kernel.cubin"]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, cwd=folder, text=True)))
    accesses = re.findall(r"\b(ld|st)\.global\S*?(?:\.v(\d))?\.[bfu](\d+)\s", ptx)
    return {
        "kernel": name_of(kernel, tensors),
        "repeats_alike": launch_twice(card, kernel, tensors),
        "registers": int(usage["REG"]),
        "shared_bytes": compiled.metadata.shared,
        "stack_bytes": int(usage["STACK"]) + int(usage["LOCAL"]),
        "access_bits": sorted({int(lanes or 1) * int(bits) for _, lanes, bits in accesses}),
    }


def name_of(kernel, tensors):
    backward = kernel.source is gpu.launches.device.rotate and tensors[-1] is not None
    return kernel.source.__name__ + " backward" * backward


def calls_of(spec, heads, dtype, normed, tokens):
    calls = []
    q, k, ids = make(spec, dtype=dtype, heads=heads, tokens=tokens)
    with patch.object(
        gpu.launches.Kernel, "__call__", lambda kernel, *tensors: calls.append((kernel, tensors))
    ):
        results = Rope(spec)(
            q.requires_grad_(), k.requires_grad_(), ids, make_norm(spec, dtype=dtype) if normed else None
        )
        if normed:
            torch.autograd.backward(results, (q.detach(), k.detach()))
    return calls


def main(arch):
    report, card = [], AbsentCard(arch)
    triton.runtime.driver.set_active(card)
    kernels.select = lambda device, dtype: gpu
    gpu.first_use._try = lambda *arguments: True  # Nothing is computed here, so nothing could pass.
    gpu.launches.count_processors = lambda device: 132
    internals.current_cuda_device = lambda: -1  # The index that `Kernel` gives these CPU tensors.
    internals.current_cuda_stream = lambda index: STREAM
    for name, case in CASES.items():
        for calls in zip(*(calls_of(*case, tokens) for tokens in TOKENS), strict=True):
            card.launches.clear()
            entry = describe(*calls[0], card)
            for kernel, tensors in calls[1:]:
                kernel(*tensors)
            report.append({"case": name, **entry, "compiles": len({launch[4] for launch in card.launches})})
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]))
