"""Work shared among processes that never outlive their parent. Tiny models gain little from threads."""

import os
import signal
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context
from multiprocessing.connection import Connection, wait


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_in_workers[Job, Outcome](
    perform: Callable[[Job], Outcome], jobs: Sequence[Job], workers: int
) -> Generator[Outcome, None, None]:
    """Each job's outcome as soon as it is there. Closing the generator ends the workers at once."""
    if (workers := min(workers, len(jobs))) <= 1:
        yield from map(perform, jobs)
        return
    context = get_context("spawn")  # A forked child can use neither CUDA nor its parent's OpenMP.
    listening, held = context.Pipe(duplex=False)
    with ProcessPoolExecutor(workers, context, _follow_parent, (listening,)) as pool, listening, held:
        try:
            for future in as_completed([pool.submit(perform, job) for job in jobs]):
                yield future.result()
        except BrokenProcessPool as error:
            raise ChildProcessError(
                "a worker process ended, perhaps for lack of memory; resume with fewer --workers"
            ) from error
        pool.shutdown()


def _follow_parent(parent: Connection) -> None:
    """Leave Ctrl-C to the parent, and exit when its end of the pipe closes, as it does however that ends."""

    def exit_when_closed() -> None:
        wait([parent])
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_when_closed, daemon=True).start()
