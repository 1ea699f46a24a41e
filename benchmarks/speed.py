"""Training speed beside Stable-Baselines3 and SBX: python benchmarks/speed.py [WORKLOAD…]

Needs Linux, the `bench` extra and a quiet machine. Every measurement is a process of its own, and
the libraries take turns. A first, uncounted round finds each one's best thread count.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

# Steps of warm-up, then steps that are timed.
STEPS = {
    "ppo-cartpole": (2_048, 40_960),
    "ppo-cheetah": (2_048, 8_192),
    "dqn-cartpole": (2_000, 10_000),
    "sac-pendulum": (300, 600),
}
NAMES = {
    "eager": "rlweave, eager",
    "compiled": "rlweave, compiled",
    "bf16": "rlweave, compiled, bfloat16",
    "sb3": "Stable-Baselines3",
    "sbx": "SBX",
    "env": "environment alone",
}
Result = dict[str, float]


def measure(workload: str, contender: str, threads: int) -> Result:
    program = Path(__file__).with_name("measure.py")
    command = [sys.executable, program, workload, contender, threads, *STEPS[workload]]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode or "runs eagerly" in done.stderr:
        sys.exit(f"{contender} failed on {workload}:\n{done.stderr}")
    result = {**json.loads(done.stdout.splitlines()[-1]), "threads": threads}
    print(f"{workload} {contender} ×{threads}: {result['speed']:,.0f}/s", file=sys.stderr)
    return result


def compare(workload: str, rounds: int, bf16: bool) -> dict[str, list[Result]]:
    cores = len(os.sched_getaffinity(0))
    counts = sorted({1, min(2, cores), min(4, cores), cores})
    has_bf16 = bf16 and workload == "sac-pendulum"  # at width 64 it gains nothing
    threads = {}
    for contender in (name for name in NAMES if name != "bf16" or has_bf16):
        trials = [measure(workload, contender, n) for n in ([1] if contender == "env" else counts)]
        threads[contender] = int(max(trials, key=lambda trial: trial["speed"])["threads"])
    results: dict[str, list[Result]] = {contender: [] for contender in threads}
    for _ in range(rounds):
        for contender, count in threads.items():
            results[contender].append(measure(workload, contender, count))
    updates = {name: runs[0]["updates"] for name, runs in results.items() if name != "env"}
    if len(set(updates.values())) != 1:
        sys.exit(f"the libraries made different numbers of updates on {workload}: {updates}")
    return results


def table(workload: str, results: dict[str, list[Result]]) -> str:
    def median(name: str, key: str = "speed") -> float:
        return statistics.median(result[key] for result in results[name])

    lines = [
        f"| `{workload}` | steps/s | range | × SB3 | × faster peer | threads | warm-up | memory |",
        "|---|--:|--:|--:|--:|--:|--:|--:|",
    ]
    for name, runs in results.items():
        speed, speeds = median(name), [run["speed"] for run in runs]
        lines.append(
            f"| {NAMES[name]} | {speed:,.0f} | {min(speeds):,.0f}–{max(speeds):,.0f} "
            f"| {speed / median('sb3'):.2f} | {speed / max(median('sb3'), median('sbx')):.2f} "
            f"| {runs[0]['threads']} | {median(name, 'warm_up'):.1f} s "
            f"| {median(name, 'memory'):,.0f} MB |"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(STEPS)}; by default all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--bf16", action="store_true", help="add bfloat16 to sac-pendulum")
    given = parser.parse_args()
    if unknown := set(given.workloads) - set(STEPS):
        parser.error(f"unknown workload {unknown.pop()!r}; choose from {', '.join(STEPS)}")
    for workload in given.workloads or STEPS:
        print(table(workload, compare(workload, given.rounds, given.bf16)), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
