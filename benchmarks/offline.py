"""Trains the recipes of each table in offline.toml side by side, and prints their scores.

Stop it at any time. The same command goes on where it was, in the middle of a run too.
"""

import argparse
import fnmatch
import io
import json
import statistics
import sys
import tomllib
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from rlweave import cli
from rlweave.recipes import RecipeConfig, load_config, preset_config, save_config

TABLES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


def rlweave(*arguments: object) -> str:
    """A command's output. It runs in this process: starting torch is much of a short run."""
    with redirect_stdout(io.StringIO()) as output:
        if cli.main([*map(str, arguments)]):
            sys.exit("stopped; the same command goes on from here")
    return output.getvalue()


def trained(config: RecipeConfig, folder: Path) -> Path:
    """The folder, with its run at an end. Only what is missing is trained."""
    if (stored := folder / "config.toml").exists():
        if load_config(stored) != config:
            raise SystemExit(f"the settings have changed since {folder} was begun; delete it")
        if not (folder / "score.json").exists():
            rlweave("resume", folder)
    else:
        folder.parent.mkdir(parents=True, exist_ok=True)
        save_config(config, file := folder.with_suffix(".toml"))
        rlweave("train", "--config", file, "--run-dir", folder)
    return folder


def dataset(table: dict[str, Any], root: Path) -> str:
    """Episodes from each checkpoint of one run of `sac`, from its first to its last."""
    how, folder = table["dataset"], root / "recorded"
    if not (folder / "demos").exists():
        trained(preset_config("sac", table["env"]).merged(how["sac"]), folder)
        rlweave("demos", folder, "--episodes", how["episodes"], "--rank-by", "return")
    return str(folder / "demos")


def score(table: dict[str, Any], name: str, seed: int, root: Path) -> float:
    """The final policy's mean return. A name is a recipe's, or has a remark after a space."""
    config = preset_config(name.split()[0], table["env"])
    config = config.merged({"seed": seed, f"eval_{config.unit}": None})
    config = config.merged(table["shared"]).merged(table["recipes"][name])
    config = config.merged({"dataset": dataset(table, root)})
    folder = trained(config, root / name.replace(" ", "-") / f"seed{seed}")
    if not (result := folder / "score.json").exists():
        partial = result.with_suffix(".partial")
        partial.write_text(rlweave("eval", folder, "--episodes", table["episodes"], "--json"))
        partial.replace(result)
    mean = json.loads(result.read_text())["mean_return"]
    print(f"{root.name}, {name}, seed {seed}: {mean:,.1f}", file=sys.stderr)
    return mean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'cheetah-iql'")
    parser.add_argument("--folder", type=Path, default=Path("runs/offline"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    given = parser.parse_args()
    rows = []
    for title, table in TABLES.items():
        for name in table["recipes"]:
            if any(fnmatch.fnmatch(f"{title}-{name}", each) for each in given.patterns):
                scores = [score(table, name, seed, given.folder / title) for seed in given.seeds]
                cells = " | ".join(f"{x:,.1f}" for x in (*scores, statistics.mean(scores)))
                rows.append(f"| {title} | {name} | {cells} |")
    if not rows:
        parser.error(f"no row matches; the tables are {', '.join(TABLES)}")
    print(f"| table | recipe | {' | '.join(f'seed {seed}' for seed in given.seeds)} | mean |")
    print("|---|---|" + "--:|" * (len(given.seeds) + 1), *rows, sep="\n")


if __name__ == "__main__":
    main()
