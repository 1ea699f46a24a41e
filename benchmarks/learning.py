"""Trains Gymnasium's tasks on several seeds, and prints the scores beside RL Baselines3 Zoo's.

Stop it at any time. The same command goes on where it was, in the middle of a run too.
"""

import argparse
import fnmatch
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from rlweave.framework import bootstrap_interval, interquartile_mean
from rlweave.recipes import RecipeConfig, load_config, preset_config
from rlweave.recipes.config.files import with_compile_decided

EPISODES = 100


class Cell(NamedTuple):
    recipe: str
    env: str
    seeds: int
    zoo_score: float  # of one run, from the zoo's benchmark.md
    zoo_steps: str
    steps: int | None = None  # if not the preset's or the default

    @property
    def name(self) -> str:
        return f"{self.recipe}-{self.env}"

    @property
    def config(self) -> RecipeConfig:
        config = preset_config(self.recipe, self.env)
        return with_compile_decided(
            config.merged({"max_env_steps": self.steps} if self.steps else {})
        )


# The zoo's LunarLander is v2, and its HalfCheetah v3.
CELLS = (
    Cell("ppo", "CartPole-v1", 5, 500, "100k"),
    Cell("dqn", "CartPole-v1", 5, 500, "50k", 50_000),
    Cell("ppo", "Acrobot-v1", 5, -73.5, "1M"),
    Cell("dqn", "Acrobot-v1", 5, -76.6, "100k"),
    Cell("ppo", "Pendulum-v1", 5, -172, "100k"),
    Cell("sac", "Pendulum-v1", 5, -157, "20k"),
    Cell("td3", "Pendulum-v1", 5, -152, "20k"),
    Cell("ppo", "LunarLander-v3", 3, 242, "1M"),
    Cell("dqn", "LunarLander-v3", 3, 154, "100k"),
    Cell("ppo", "LunarLanderContinuous-v3", 3, 271, "1M"),
    Cell("sac", "LunarLanderContinuous-v3", 3, 260, "500k"),
    Cell("td3", "LunarLanderContinuous-v3", 3, 207, "300k"),
    Cell("ppo", "HalfCheetah-v5", 3, 5_819, "1M"),
    Cell("sac", "HalfCheetah-v5", 3, 9_535, "1M"),
)


def rlweave(*arguments: object) -> str:
    command = [sys.executable, "-m", "rlweave", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"rlweave {' '.join(command[3:])} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def score(cell: Cell, seed: int, root: Path, device: str) -> float:
    """The final policy's mean return. Only what is missing is trained or played."""
    folder = root / cell.name / f"seed{seed}"
    config, result = folder / "config.toml", folder / "score.json"
    wanted = cell.config.merged({"seed": seed})
    if config.exists() and load_config(config).merged({"device": "cpu"}) != wanted:
        raise SystemExit(f"the preset has changed since {folder} was begun; delete that folder")
    if not result.exists():
        if config.exists():
            rlweave("resume", folder)
        else:
            flags = "--env", cell.env, "--seed", seed, "--device", device, "--run-dir", folder
            rlweave("train", cell.recipe, "--max-env-steps", wanted.max_env_steps, *flags)
        partial = result.with_suffix(".partial")
        partial.write_text(rlweave("eval", folder, "--episodes", EPISODES, "--json"))
        partial.replace(result)
    mean = json.loads(result.read_text())["mean_return"]
    print(f"{cell.name}, seed {seed}: {mean:,.1f}", file=sys.stderr)
    return mean


def row(cell: Cell, scores: list[float]) -> str:
    low, high = bootstrap_interval(scores)
    steps = cell.config.max_env_steps or 0
    ours = f"{steps / 1000:,.0f}k | {interquartile_mean(scores):,.1f} | {low:,.1f} to {high:,.1f}"
    seeds = ", ".join(f"{x:,.0f}" for x in scores)
    zoo = f"{cell.zoo_score:,g} ({cell.zoo_steps})"
    return f"| `{cell.recipe}` | {cell.env} | {ours} | {seeds} | {zoo} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "patterns", nargs="*", default=["*"], help="such as 'ppo-*' or '*Pendulum*'"
    )
    parser.add_argument("--folder", type=Path, default=Path("runs/learning"))
    parser.add_argument("--jobs", type=int, default=2, help="runs at once")
    parser.add_argument("--device", default="cpu", help="for the runs that have not begun")
    given = parser.parse_args()
    cells = [c for c in CELLS if any(fnmatch.fnmatch(c.name, each) for each in given.patterns)]
    if not cells:
        parser.error(f"no cell matches; they are {', '.join(cell.name for cell in CELLS)}")
    pool = ThreadPoolExecutor(given.jobs)
    try:
        jobs = [
            [pool.submit(score, c, s, given.folder, given.device) for s in range(c.seeds)]
            for c in cells
        ]
        rows = [row(c, [job.result() for job in own]) for c, own in zip(cells, jobs, strict=True)]
    except KeyboardInterrupt:
        sys.exit("stopped; the same command goes on from here")
    finally:
        pool.shutdown(cancel_futures=True)
    print("| recipe | environment | steps | IQM | 95% interval | each seed | the zoo (steps) |")
    print("|---|---|--:|--:|--:|---|--:|", *rows, sep="\n")
    folders = [given.folder / cell.name for cell in cells]
    print(rlweave("plot", *folders, "--output", given.folder / "curves.png"), file=sys.stderr)


if __name__ == "__main__":
    main()
