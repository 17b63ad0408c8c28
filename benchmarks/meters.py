"""Time and peak memory of work that takes too long to repeat often."""

import argparse
import ctypes
import os
import statistics
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers

from benchmarks.timing import equalize_memory

_running: set["Meter"] = set()


class Measured(NamedTuple):
    seconds: float  # The median.
    peak: int  # Bytes beyond those that were in use before.
    rounds: int
    result: Any = None
    latest_call: str | None = None  # Of a model that the work made for itself.


class _Heap(ctypes.Structure):
    """glibc's `mallinfo2`."""

    _fields_ = [
        (name, ctypes.c_size_t) for name in ("arena", "a", "b", "c", "mapped", "d", "e", "in_use", "f", "g")
    ]


def _bytes_in_use() -> int:
    ask = ctypes.CDLL(None).mallinfo2
    ask.restype = _Heap
    heap = ask()
    return heap.in_use + heap.mapped


def parse_options(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """The options of `parser`, and those that the models of `subjects` need."""
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--layers", type=int, default=2, help="of the model with Qwen3-VL-2B's widths")
    parser.add_argument(
        "--seconds", type=float, default=60, help="for each row, which has at least one round"
    )
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return parser.parse_args()


def prepare_heap(device: torch.device, share: float) -> None:
    """Touch that share of the free memory, or whoever runs first would pay for the heap's page faults."""
    if device.type == "cpu":
        equalize_memory()
        torch.ones(int(os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * share), dtype=torch.uint8)


class Meter:
    """On the CPU a thread asks the heap what is in use, since the heap itself keeps its pages."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu, self.times, self.peak, self.kept = device.type == "cuda", [], 0, 0

    @property
    def working(self) -> int:
        """The peak, less what the work left behind."""
        return self.peak - self.kept

    def start(self) -> None:
        if self.on_gpu:
            self._read_gpu_peak()
            self._before = torch.cuda.memory_allocated()
        else:
            self._before, self._done = _bytes_in_use(), threading.Event()
            self._watcher = threading.Thread(target=self._watch, daemon=True)
            self._watcher.start()
        _running.add(self)
        self._began = time.perf_counter()

    def stop(self) -> None:
        if self.on_gpu:
            self._read_gpu_peak()
        self.times.append(time.perf_counter() - self._began)
        _running.remove(self)
        self.kept = (torch.cuda.memory_allocated() if self.on_gpu else _bytes_in_use()) - self._before
        if not self.on_gpu:
            self._done.set()
            self._watcher.join()

    @staticmethod
    def _read_gpu_peak() -> None:
        """torch keeps one peak, and meters may be nested."""
        torch.cuda.synchronize()
        for meter in _running:
            meter.peak = max(meter.peak, torch.cuda.max_memory_allocated() - meter._before)
        torch.cuda.reset_peak_memory_stats()

    def _watch(self) -> None:
        while not self._done.wait(0.01):
            self.peak = max(self.peak, _bytes_in_use() - self._before)

    def measured(self, result: Any = None) -> Measured:
        return Measured(statistics.median(self.times), self.peak, len(self.times), result)


def alternate(
    works: dict[str, Callable[[], Any]], device: torch.device, seconds: float
) -> dict[str, Measured]:
    """Rounds of all contenders in turn: one, and as many more as fit in `seconds`."""
    meters, results = {name: Meter(device) for name in works}, {}
    began, rounds = time.perf_counter(), 0
    while not rounds or (time.perf_counter() - began) * (rounds + 1) / rounds < seconds:
        rounds += 1
        for name, work in works.items():
            meters[name].start()
            results[name] = work()
            meters[name].stop()
    return {name: meter.measured(results[name]) for name, meter in meters.items()}
