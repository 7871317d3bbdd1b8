"""Threads that fill batches ahead of the loop. The loop's own thread joins in whenever it would wait."""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue

Task = Callable[[], object]

_USUAL_THREADS = 4  # the kernels are limited by memory speed well before they run out of cores
_DECODING_THREADS = 16  # each holds the GIL for a small part of an image's time


def thread_count(num_workers: int, decoding: bool = False) -> int:
    """How many threads work on an epoch, the loop's own included."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    share = cores // max(1, int(ranks)) if ranks.isdigit() else cores
    return min(cores, max(num_workers + 1, min(share, _DECODING_THREADS if decoding else _USUAL_THREADS)))


class Job:
    """Tasks that together make one result."""

    def __init__(self, tasks: int) -> None:
        self.left = tasks
        self.outcomes: SimpleQueue[BaseException | None] = SimpleQueue()


class ThreadPool:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._queue: SimpleQueue[tuple[Task, Job] | None] = SimpleQueue()
        self._helpers: list[threading.Thread] = []
        self._submitted = 0

    def submit(self, tasks: Sequence[Task]) -> Job:
        job = Job(len(tasks))
        for task in tasks:
            self._queue.put((task, job))
        self._submitted += len(tasks)
        while len(self._helpers) < min(self.threads, self._submitted) - 1:
            helper = threading.Thread(target=_serve, args=(self._queue,), name="truestep-loader", daemon=True)
            helper.start()
            self._helpers.append(helper)
        return job

    def wait(self, job: Job) -> None:
        """Return when the job is done, or raise what one of its tasks raised."""
        while job.left:
            if job.outcomes.empty():
                with suppress(Empty):
                    _perform(self._queue.get_nowait())
                    continue
            error = job.outcomes.get()
            job.left -= 1
            if error is not None:
                raise error

    def stop(self) -> None:
        """Drop the tasks that have not begun, and end the threads."""
        with suppress(Empty):
            while True:
                self._queue.get_nowait()
        helpers, self._helpers = self._helpers, []
        for _ in helpers:
            self._queue.put(None)
        for helper in helpers:
            if helper is not threading.current_thread():  # the garbage collector can call this anywhere
                helper.join()


def _serve(queue: SimpleQueue[tuple[Task, Job] | None]) -> None:
    while _perform(queue.get()):
        pass


def _perform(item: tuple[Task, Job] | None) -> bool:
    if item is None:
        return False
    task, job = item
    try:
        task()
    except BaseException as error:
        job.outcomes.put(error)
        if isinstance(error, KeyboardInterrupt):
            raise
    else:
        job.outcomes.put(None)
    return True
