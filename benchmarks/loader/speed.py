"""Print a table of truestep.Loader's speed beside DataLoader's, with each row's target.

    python benchmarks/loader/speed.py [ROW ...] [--rounds N] [--cores N]

Exits with 1 if a target is missed. Where there is CUDA, the built-in rows run there too, with no target.
"""

import argparse
import os
import sys
import warnings
from statistics import median

import built_in
import images
import own_classes
import torch
from measure import compare

ROWS = {**built_in.ROWS, **own_classes.ROWS, **images.ROWS}
HEADINGS = "Pipeline", "Batch", "Loader", "Beside", "Its speed", "Times as fast", "Target", "Result"


def show(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def rounded(number):
    return f"{float(f'{number:.3g}'):,.{0 if number >= 10 else 1}f}"


def report(row, result, device):
    """Print a line for DataLoader and one for each peer, and return whether no target was missed."""
    others = [(f"DataLoader, {result.workers} workers", result.dataloader, row.target)]
    others += [(peer.name, rates, peer.target) for peer, rates in result.peers.items()]
    title = row.title if device == "cpu" else f"{row.title}, on {device}"
    first, met = [title, row.batch_size, rounded(median(result.ours))], True
    for name, rates, target in others:
        if not rates:
            show(*first, name, "", "", target, "not installed")
            continue
        ratios = result.ratios(rates)
        times = f"{rounded(median(ratios))} ({rounded(min(ratios))} to {rounded(max(ratios))})"
        judged = device == "cpu" and target is not None
        missed = judged and median(ratios) < target
        verdict = (target, "miss" if missed else "pass") if judged else ("", "")
        show(*first, name, rounded(median(rates)), times, *verdict)
        first, met = [""] * 3, met and not missed
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", default=list(ROWS), metavar="ROW", help="\n".join(ROWS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cores", type=int, default=2)
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(unknown)}")
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.cores])
    torch.set_num_threads(options.cores)
    warnings.filterwarnings("ignore", "This DataLoader will create|truestep.Loader")
    print(f"Samples a second on {options.cores} cores, torch {torch.__version__}, {options.rounds} rounds\n")
    show(*HEADINGS)
    show(*["---"] * len(HEADINGS))
    met = True
    for name in options.rows:
        for device in ["cpu", "cuda"] if name in built_in.ROWS and torch.cuda.is_available() else ["cpu"]:
            met &= report(ROWS[name], compare(ROWS[name], options.rounds, options.cores, device), device)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
