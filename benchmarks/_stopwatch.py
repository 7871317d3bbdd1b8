"""Run a script as Python would, and write down when each of its steps ended. It owes nothing to truestep.

    python _stopwatch.py FILE STEP MOST SCRIPT [ARGS...]

STEP is `optimizer` for any optimizer's step, or else a function of torch that each step calls once, such as
`torch.multinomial`. The script is stopped after MOST steps, unless that is 0. FILE gets the times as JSON.
No module is hooked, since that would change what torch.compile does.
"""

import json
import os
import pkgutil
import runpy
import sys
import time


def after_each(step, tick):
    from torch.optim.optimizer import register_optimizer_step_post_hook

    if step == "optimizer":
        register_optimizer_step_post_hook(lambda *_: tick())
        return
    path, _, name = step.rpartition(".")
    owner = pkgutil.resolve_name(path)
    function = getattr(owner, name)

    def ticking(*arguments, **keywords):
        result = function(*arguments, **keywords)
        tick()
        return result

    setattr(owner, name, ticking)


def main():
    _, file, step, most, *sys.argv = sys.argv
    sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
    ticks, most = [], int(most)

    def tick():
        ticks.append(time.perf_counter())
        if len(ticks) == most:
            sys.exit()

    after_each(step, tick)
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    finally:
        with open(file, "w") as output:
            json.dump(ticks, output)


if __name__ == "__main__":
    main()
