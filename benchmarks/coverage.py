"""How often the 95% intervals of `rlweave compare` hold the truth, on simulated scores.

python -m benchmarks.coverage
"""

import numpy as np

from rlweave.framework import statistics

SHAPES = {
    "normal": lambda rng, n: rng.normal(size=n),
    "skewed": lambda rng, n: rng.lognormal(size=n),
    "two peaks": lambda rng, n: 4.0 * (rng.random(n) < 0.7) + rng.normal(size=n),  # 30% fail
}
SIZES = [(5, 1), (10, 1), (30, 1), (3, 3), (3, 5), (5, 5)]  # runs, tasks


def coverage(
    measure: str, shape: str, runs: int, tasks: int, *, trials: int, resamples: int
) -> float:
    rng = np.random.default_rng(0)

    def draw(runs: int, lead: float = 0.0) -> list[np.ndarray]:
        return [SHAPES[shape](rng, runs) + 0.3 * task + lead for task in range(tasks)]

    if measure == "iqm":
        truth = statistics.pooled_iqm(draw(200_000))
        ends = [
            statistics.interval(statistics.pooled_iqm, draw(runs), resamples=resamples, seed=k)
            for k in range(trials)
        ]
    else:
        truth = statistics.improvement(draw(100_000, lead=1), draw(100_000))
        ends = [
            statistics.improvement_interval(draw(runs, lead=1), draw(runs), resamples)
            for _ in range(trials)
        ]
    return float(np.mean([low <= truth <= high for low, high in ends]))


if __name__ == "__main__":
    print("| runs × tasks |", " | ".join(f"{runs} × {tasks}" for runs, tasks in SIZES), "|")
    for measure in ("iqm", "improvement"):
        for shape in SHAPES:
            rates = (coverage(measure, shape, *x, trials=500, resamples=1_000) for x in SIZES)
            print(f"| {measure}, {shape} |", " | ".join(f"{x:.0%}" for x in rates), "|", flush=True)
