"""tqc and crossq beside sb3-contrib, by the method of speed.py: python benchmarks/contrib_speed.py

Needs Linux, sb3-contrib and a quiet machine. Each library has the same number of threads.
"""

import argparse
import sys
from contextlib import ExitStack, closing
from statistics import median

from speed import CONTRIB_STEPS, Contender, take_turns

NAMES = {"sb3": "sb3-contrib", "eager": "eager", "compiled": "compiled"}


def row(workload: str, rounds: int, threads: int) -> str:
    with ExitStack() as stack:
        everyone = [
            stack.enter_context(closing(Contender(workload, name, threads, "cpu")))
            for name in NAMES
        ]
        take_turns(everyone, rounds)
    if len(updates := {each.turns[-1]["updates"] for each in everyone}) != 1:
        sys.exit(f"the libraries made different numbers of updates on {workload}: {updates}")
    peer, *ours = (each.speeds for each in everyone)
    cells = [
        f"{median(own):,.0f} ({median(a / b for a, b in zip(own, peer, strict=True)):.2f}×)"
        for own in ours
    ]
    return f"| `{workload}` | {median(peer):,.0f} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--threads", type=int, default=1)
    given = parser.parse_args()
    print(f"| steps/s | {' | '.join(NAMES.values())} |\n|---|--:|--:|--:|")
    for workload in CONTRIB_STEPS:
        print(row(workload, given.rounds, given.threads), flush=True)


if __name__ == "__main__":
    main()
