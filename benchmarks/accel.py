"""What each piece of `policies/accel` gives on whole runs: python benchmarks/accel.py [WORKLOAD…]

Each variant takes turns with the unchanged run, as in `speed.py`, on one thread. A figure is the
median, over the rounds, of the unchanged run's speed divided by the variant's.
"""

import argparse
from contextlib import ExitStack, closing
from statistics import median

from speed import STEPS, Contender, take_turns
from variants import VARIANTS

STEPS["cartpole-256"] = (16_384, 131_072)
NAMES = ["eager", "eager+no-recording", "compiled"]
NAMES += [f"compiled+{name}" for name in VARIANTS if name != "no-recording"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(STEPS)}; by default all")
    parser.add_argument("--rounds", type=int, default=15)
    given = parser.parse_args()
    for workload in given.workloads or STEPS:
        with ExitStack() as stack:
            runs = {
                name: stack.enter_context(closing(Contender(workload, name, 1, "cpu")))
                for name in NAMES
                if "own" not in name or workload.startswith("ppo")
            }
            take_turns(list(runs.values()), given.rounds)
        for name, run in runs.items():
            pairs = zip(runs[name.partition("+")[0]].speeds, run.speeds, strict=True)
            gain = median(whole / changed for whole, changed in pairs)
            print(
                f"{workload:13} {name:22} {median(run.speeds):9,.0f} steps/s {gain:6.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
