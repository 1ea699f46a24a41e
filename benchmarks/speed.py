"""Training speed beside other libraries: python benchmarks/speed.py [WORKLOAD…]

Needs Linux, the `bench` extra and a quiet machine. Each library trains in a process of its own, and
they take short turns, so that a change in the machine's speed falls on all of them. The first
rounds are not counted: they find each one's best thread count. The workloads that run beside
rsl_rl use every core, and the one beside rejax uses one.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

# Steps of warm-up, then steps in each turn.
STEPS = {
    "ppo-cartpole": (2_048, 8_192),
    "ppo-cheetah": (2_048, 2_048),
    "dqn-cartpole": (2_000, 2_000),
    "sac-pendulum": (300, 100),
    "tensor-cartpole": (2_048, 16_384),
    "tensor-small": (98_304, 98_304),
    "tensor-large": (98_304, 98_304),
}
CONTRIB_STEPS = {"tqc-pendulum": (276, 48), "crossq-pendulum": (268, 6), "crossq-256": (274, 30)}
TRIAL_ROUNDS = 3
PAUSE = 0.05  # seconds; idle OpenMP threads spin for a while, and would slow the next turn
NAMES = {
    "eager": "rlweave, eager",
    "compiled": "rlweave, compiled",
    "bf16": "rlweave, compiled, bfloat16",
    "old-eager": "the older commit, eager",
    "old-compiled": "the older commit, compiled",
    "sb3": "Stable-Baselines3",
    "sbx": "SBX",
    "env": "environment alone",
    "rsl": "rsl_rl",
    "rsl-compiled": "rsl_rl, compiled",
    "rejax": "rejax",
}
PEERS, TENSOR_PEERS = ("sb3", "sbx"), ("rsl", "rsl-compiled")


class Contender:
    def __init__(self, workload: str, name: str, threads: int, device: str) -> None:
        self.name, self.threads, self._steps = name, threads, (STEPS | CONTRIB_STEPS)[workload][1]
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        program, warm_up = (
            Path(__file__).with_name("measure.py"),
            (STEPS | CONTRIB_STEPS)[workload][0],
        )
        self._process = subprocess.Popen(
            [sys.executable, *map(str, (program, workload, name, threads, device, warm_up))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
        )
        self.warm_up = self._report()["seconds"]
        self.turns: list[dict[str, float]] = []

    def _report(self) -> dict[str, float]:
        line = next((line for line in self._process.stdout if line.startswith("turn ")), None)
        errors = os.pread(self._errors.fileno(), 1 << 20, 0).decode(errors="replace")
        if line is None or "runs eagerly" in errors:
            sys.exit(f"{self.name} failed:\n{errors}")
        return json.loads(line.removeprefix("turn "))

    def take_turn(self) -> None:
        time.sleep(PAUSE)
        print(self._steps, file=self._process.stdin, flush=True)
        self.turns.append(self._report())

    @property
    def speeds(self) -> list[float]:
        return [turn["steps"] / turn["seconds"] for turn in self.turns]

    def close(self) -> None:
        self._process.communicate()
        self._errors.close()


def take_turns(contenders: list[Contender], rounds: int) -> None:
    for contender in contenders:
        contender.turns.clear()
    for _ in range(rounds):
        for contender in contenders:
            contender.take_turn()


def compare(workload: str, rounds: int, bf16: bool, device: str) -> dict[str, Contender]:
    cores = len(os.sched_getaffinity(0))
    counts = sorted({1, min(2, cores), min(4, cores), cores}) if device == "cpu" else [1]
    has_bf16 = bf16 and workload == "sac-pendulum"  # at width 64 it gains nothing
    names = ["eager", "compiled", *["bf16"] * has_bf16, *PEERS, "env"]
    names += ["old-eager", "old-compiled"] * ("OLD_RLWEAVE" in os.environ)
    if workload == "tensor-cartpole":
        names, counts = ["eager", "compiled", "rejax"], [1]
    elif workload.startswith("tensor"):
        names, counts = ["eager", "compiled", *TENSOR_PEERS], counts[-1:]
    with ExitStack() as stack:
        trials = [
            stack.enter_context(closing(Contender(workload, name, threads, device)))
            for name in names
            for threads in ([1] if name == "env" else counts)
        ]
        take_turns(trials, TRIAL_ROUNDS if len(counts) > 1 else 1)
        fastest = {trial.name: trial for trial in sorted(trials, key=lambda t: median(t.speeds))}
        best = {name: fastest[name] for name in NAMES if name in fastest}
        take_turns(list(best.values()), rounds)
    updates = {name: c.turns[-1]["updates"] for name, c in best.items() if name != "env"}
    if len(set(updates.values())) != 1:
        sys.exit(f"the libraries made different numbers of updates on {workload}: {updates}")
    return best


def table(workload: str, results: dict[str, Contender]) -> str:
    def ratio(one: Contender, other: Contender) -> float:
        """The median over the rounds of the ratio within a round."""
        return median(a / b for a, b in zip(one.speeds, other.speeds, strict=True))

    peers = [results[name] for name in (*PEERS, *TENSOR_PEERS, "rejax") if name in results]
    first, second = peers[0], peers[-1]
    faster_peer = first if ratio(first, second) > 1 else second
    short = "SB3" if first.name == "sb3" else NAMES[first.name]
    lines = [
        f"| `{workload}` | steps/s | range | × {short} | × faster peer | threads | warm-up "
        "| memory |",
        "|---|--:|--:|--:|--:|--:|--:|--:|",
    ]
    for name, c in results.items():
        lines.append(
            f"| {NAMES[name]} | {median(c.speeds):,.0f} "
            f"| {min(c.speeds):,.0f}–{max(c.speeds):,.0f} | {ratio(c, first):.2f} "
            f"| {ratio(c, faster_peer):.2f} | {c.threads} | {c.warm_up:.0f} s "
            f"| {c.turns[-1]['memory']:,.0f} MB |"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(STEPS)}; by default all")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--bf16", action="store_true", help="add bfloat16 to sac-pendulum")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--beside", metavar="COMMIT", help="add an older rlweave, such as 88e3b96")
    given = parser.parse_args()
    if unknown := set(given.workloads) - set(STEPS):
        parser.error(f"unknown workload {unknown.pop()!r}; choose from {', '.join(STEPS)}")
    with tempfile.TemporaryDirectory() as folder:
        if given.beside:
            command = ["git", "archive", given.beside, "rlweave", "benchmarks"]
            files = subprocess.check_output(command, cwd=Path(__file__).parent.parent)
            subprocess.run(["tar", "x", "-C", folder], input=files, check=True)
            os.environ["OLD_RLWEAVE"] = folder
        for workload in given.workloads or STEPS:
            results = compare(workload, given.rounds, given.bf16, given.device)
            print(table(workload, results), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
