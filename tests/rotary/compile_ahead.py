"""Compile what the public call would launch, for a GPU that need not be there, and print a JSON report.

It runs as a process of its own, because the compiler and the interpreter cannot share one.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from mrope import Rope, Spec
from mrope.rotary import kernels
from mrope.rotary.kernels import gpu
from tests.rotary.oracle import QWEN3_VL, make, make_norm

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


def describe(kernel, tensors, arch):
    signature, constants, hints = {}, {}, {}
    for parameter, value in zip(kernel.source.params, (*tensors, *kernel.arguments), strict=True):
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        elif isinstance(value, torch.Tensor):
            signature[parameter.name], hints[parameter.num,] = mangle_type(value), [["tt.divisibility", 16]]
        else:
            signature[parameter.name] = parameter.annotation
    source = ASTSource(kernel.source, signature, constants, hints)
    compiled = triton.compile(source, target=GPUTarget("cuda", arch, 32), options={"num_warps": kernel.warps})
    ptx = compiled.asm["ptx"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        target = re.search(r"\.target (\w+)", ptx)[1]
        command = [triton.knobs.nvidia.ptxas.path, "-v", f"-arch={target}", "kernel.ptx"]
        log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    accesses = re.findall(r"\b(ld|st)\.global\S*?(?:\.v(\d))?\.[bfu](\d+)\s", ptx)
    return {
        "kernel": kernel.source.__name__ + " backward" * constants.get("BACKWARD", False),
        "registers": int(re.search(r"Used (\d+) registers", log)[1]),
        "shared_bytes": compiled.metadata.shared,
        "spilled_bytes": sum(map(int, re.findall(r"(\d+) bytes spill", log))),
        "access_bits": sorted({int(lanes or 1) * int(bits) for _, lanes, bits in accesses}),
    }


def main(arch):
    launches, report = [], []
    kernels.select = lambda device, dtype: gpu
    gpu.Kernel.__call__ = lambda kernel, *tensors: launches.append((kernel, tensors))
    for name, (spec, heads, dtype, normed) in CASES.items():
        q, k, ids = make(spec, dtype=dtype, heads=heads)
        results = Rope(spec)(
            q.requires_grad_(), k.requires_grad_(), ids, make_norm(spec, dtype=dtype) if normed else None
        )
        if normed:
            torch.autograd.backward(results, (q.detach(), k.detach()))
        report += [{"case": name, **describe(*launch, arch)} for launch in launches]
        launches.clear()
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]))
