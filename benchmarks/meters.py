"""Time and peak memory of work that takes too long to repeat often."""

import ctypes
import statistics
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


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


class Meter:
    """On the CPU a thread asks the heap what is in use, since the heap itself keeps its pages."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu, self.times, self.peak = device.type == "cuda", [], 0

    def start(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            self._before = torch.cuda.memory_allocated()
        else:
            self._before, self._done = _bytes_in_use(), threading.Event()
            self._watcher = threading.Thread(target=self._watch, daemon=True)
            self._watcher.start()
        self._began = time.perf_counter()

    def stop(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()
            self.peak = max(self.peak, torch.cuda.max_memory_allocated() - self._before)
        self.times.append(time.perf_counter() - self._began)
        if not self.on_gpu:
            self._done.set()
            self._watcher.join()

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
