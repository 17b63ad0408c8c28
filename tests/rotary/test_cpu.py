"""The CPU kernel as a guest in a process: threads, forks and the disk cache."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from llvmlite import binding as llvm
from torch.utils.data import DataLoader

import mrope
from mrope import Rope, Spec
from mrope.rotary.kernels import cpu
from mrope.rotary.kernels.cpu import channels, compiler, loops, threads
from tests.rotary.oracle import (
    DTYPES,
    QWEN3_VL,
    assert_rounded_once,
    check_both_passes,
    exact_pair,
    make,
    make_norm,
)

rope = Rope(QWEN3_VL)
CHECK = """
import torch
threads = torch.get_num_threads()
from mrope import Rope
from mrope.rotary.kernels.cpu import compiler
from tests.rotary.oracle import *
spec = Spec.cyclic(22, rotary_dim=18)
for dtype in {dtypes}:
    q, k, ids = make(spec, dtype=dtype, tokens=(2, 999))
    assert_rounded_once(Rope(spec)(q, k, ids), exact_pair(spec, q, k, ids))
assert torch.get_num_threads() == threads
print(sum(kernel.cache_hits for kernel in compiler._loaded), len(compiler._loaded))
"""


def cache_hits_in_a_new_process(dtypes="DTYPES[:1]", **environment):
    command = [sys.executable, "-c", CHECK.format(dtypes=dtypes)]
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    output = subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2], text=True)
    return tuple(map(int, output.split()))


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def large_step():
    generator = torch.Generator().manual_seed(0)
    q, k, weight = (torch.randn(*shape, 128, generator=generator) for shape in ((3, 211, 4), (3, 211, 2), ()))
    ids = torch.randint(9999, (3, 3, 211), generator=generator)
    results = rope(q.requires_grad_(), k, ids, mrope.QKNorm(weight.requires_grad_(), weight))
    return [x.detach() for x in (*results, *torch.autograd.grad(results, (q, weight), (q, k)))]


def test_the_thread_count_is_followed_kept_and_changes_no_bit(set_threads, monkeypatch):
    teams, start_team = [], threads._runtime.GOMP_parallel
    monkeypatch.setattr(
        threads._runtime, "GOMP_parallel", lambda *args: (teams.append(args[2]), start_team(*args))
    )
    results = []
    for count in (1, 2, 7):
        set_threads(count)
        teams.clear()
        results.append(large_step())
        assert set(teams) == {count} - {1}
        assert torch.get_num_threads() == count
    assert all(torch.equal(a, b) for other in results[1:] for a, b in zip(results[0], other, strict=True))


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("spec", [QWEN3_VL, Spec.axial(72), Spec.cyclic(22, rotary_dim=18)], ids=repr)
def test_stores_that_bypass_the_caches(set_threads, monkeypatch, fresh_plans, spec, dtype):
    set_threads(2)
    monkeypatch.setattr(cpu, "_STREAMED_BYTES", 0)
    monkeypatch.setattr(cpu, "_PREFETCHED_BYTES", 0)
    check_both_passes(
        Rope(spec), spec, *make(spec, dtype=dtype, tokens=(2, 301)), make_norm(spec, dtype=dtype)
    )


@pytest.mark.parametrize("zeros", [False, True], ids=["without zeros", "with zeros"])
def test_every_bfloat16_is_rounded_as_torch_rounds_it(zeros):
    """A head that holds a zero is rounded by other code, on a processor with bfloat16 instructions."""
    spec = Spec.axial(72)
    tops = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    bits = (tops[:, None] + torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)).flatten()
    cos = bits.view(torch.float32).repeat(3).view(-1, 36)
    cos[:, 7] = 0 if zeros else 1
    table = mrope.Table(torch.stack((cos, torch.zeros_like(cos)), 1), Rope(spec).table(bits[:2, None]).angles)
    ones = torch.ones(len(cos), 1, 72, dtype=torch.bfloat16)
    result, _ = Rope(spec)(ones, ones, table)
    torch.testing.assert_close(result[:, 0], cos.tile(2).bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_several_threads_share_one_rope(set_threads):
    set_threads(2)
    norm = make_norm(QWEN3_VL)
    jobs = [make(QWEN3_VL, tokens=(1, length)) for length in range(1, 400, 7)]
    with ThreadPoolExecutor(8) as pool:
        for job, results in zip(jobs, pool.map(lambda job: rope(*job, norm), jobs), strict=True):
            assert_rounded_once(results, exact_pair(QWEN3_VL, *job, norm))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("worker_threads", [1, 2])
def test_forked_data_loader_workers(set_threads, worker_threads):
    set_threads(2)
    inputs = make(QWEN3_VL, tokens=(1, 300))
    expected, _ = rope(*inputs)

    def rotate_in_worker(_):
        torch.set_num_threads(worker_threads)
        return rope(*inputs)[0].numpy()

    loader = DataLoader(
        range(2), num_workers=2, collate_fn=rotate_in_worker, multiprocessing_context="fork", timeout=60
    )
    assert [(result == expected.numpy()).all() for result in loader] == [True, True]


def test_a_new_length_or_head_count_compiles_nothing():
    rope(*make(QWEN3_VL))
    compiled = len(compiler._loaded)
    for length in (1, 17, 1025):
        rope(*make(QWEN3_VL, tokens=(3, length), heads=(length % 5, 1)))
    assert len(compiler._loaded) == compiled


def test_kernels_come_from_disk_and_a_damaged_cache_does_no_harm(tmp_path):
    settings = {"NUMBA_CACHE_DIR": tmp_path, "OMP_NUM_THREADS": 1}
    assert cache_hits_in_a_new_process(**settings) == (0, 2)
    assert cache_hits_in_a_new_process(**settings) == (2, 2)
    for path in tmp_path.rglob("*.nbc"):
        path.write_bytes(path.read_bytes()[:100])
    assert cache_hits_in_a_new_process(**settings) == (0, 2)


def test_processes_that_fill_a_cold_cache_at_once(tmp_path):
    def run(dtypes):
        return cache_hits_in_a_new_process(dtypes, NUMBA_CACHE_DIR=tmp_path, OMP_NUM_THREADS=1)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, ["DTYPES[:1]", "DTYPES[:1]", "DTYPES[1:2]"]))
    assert run("DTYPES[:2]") == (3, 3)


@pytest.mark.parametrize("kind", [channels.FLOAT32, channels.BFLOAT16, channels.FLOAT16])
def test_the_kernel_lowers_to_vector_code_for_aarch64(kind, monkeypatch):
    monkeypatch.setattr(channels, "has_bfloat16_instructions", lambda: False)
    kernel = compiler._compile(loops.rotate(kind, kind, 32, 16, False, True, False, 0, 1), cache=False)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    module = llvm.parse_assembly(kernel.inspect_llvm())
    for function in module.functions:
        if function.name.startswith("NRT_") and not function.is_declaration:
            function.linkage = "available_externally"  # Numba's own runtime is already lowered for the host.
    machine = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    assembly = machine.emit_assembly(module)
    assert re.search(r"fmul\s+v\d+\.4s", assembly)
    assert not re.search(r"\bbl\s+__", assembly)  # Numba could not link a compiler's helper.


def test_an_install_with_nowhere_to_write(tmp_path):
    # A file where each folder would go stops even root.
    shutil.copytree(
        Path(mrope.__file__).parent, tmp_path / "mrope", ignore=shutil.ignore_patterns("__pycache__")
    )
    blocker = tmp_path / "mrope/rotary/kernels/cpu/__pycache__"
    blocker.touch()
    nowhere = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), blocker)
    assert cache_hits_in_a_new_process(PYTHONPATH=tmp_path, **nowhere) == (0, 2)


def test_a_processor_with_no_vector_extensions(tmp_path):
    hits, _ = cache_hits_in_a_new_process("DTYPES", NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=tmp_path)
    assert hits == 0
