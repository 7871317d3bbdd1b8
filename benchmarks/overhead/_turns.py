"""Running a loop in turns, one for each line of standard input."""

import signal
import sys
import threading
import time


def take_turns(work):
    """`work` returns a loss. No loop statement is used, so waiting for a turn is in no step."""

    def turn(_line):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGURG})
        began = time.perf_counter()
        loss = work().item()
        took = time.perf_counter() - began
        # Samples of this process as it waits would slow the other one.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGURG})
        print(loss.hex(), took, flush=True)

    # Until a process has had a second thread, glibc's locks are nearly free. With two cores or a GPU, torch
    # has started one by now. Held to one core, only the recorded side would get one, from the profiler.
    threading.Thread().start()
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGURG})
    print("ready", flush=True)
    list(map(turn, sys.stdin))
