"""Edited forks on a real Ray, whose workers have never seen their modules."""

# ruff: noqa: F811
import json
import os
from pathlib import Path

import pytest

from tests.cli.conftest import cli  # noqa: F401
from tests.forks import EDITS, fork, only, tiny_flags  # noqa: F401
from tests.runs import assert_same_run, logged


@pytest.mark.parametrize("base", only("sac"))
def test_a_fork_collects_on_a_worker_with_its_own_class(cli, fork, local_ray, base):
    name = fork(base, is_edited=True)
    with Path(f"{name}.py").open("a", encoding="utf-8") as file:
        kind = f"{base.upper()}Policy"
        file.write(
            f"\nimport os\nusual = {kind}.draw_noise\n"
            "def draw_noise(self, rng, rows, epsilon=None):\n"
            f"    Path({str(Path.cwd())!r}, f'acted-{{os.getpid()}}').touch()\n"
            "    return usual(self, rng, rows)\n"
            f"{kind}.draw_noise = draw_noise\n"
        )
    cli("train", *tiny_flags(name, base, max_env_steps=160), "--workers", 1, "--run-dir", "run")
    assert logged(Path("run"))[-1]["train_iter"] > 0
    assert {path.name for path in Path().glob("acted-*")} - {f"acted-{os.getpid()}"}


@pytest.mark.slow
@pytest.mark.parametrize("base", EDITS)
def test_a_fork_sweeps(cli, fork, local_ray, base):
    flags = tiny_flags(name := fork(base, is_edited=True), base, max_env_steps=110)
    search = "--search", "policy.learning-rate=1e-3,1e-2", "--no-early-stopping", "--seeds", 1
    cli("sweep", *flags, *search, "--cpus-per-run", 4, "--parallel-settings", 1, "--run-dir", "s")
    results = json.loads(Path("s/results.json").read_text())
    assert [row["status"] for row in results["settings"]] == ["finished"] * 2
    cli("train", "--config", "s/best/config.toml", "--run-dir", "again")
    assert_same_run(Path("again"), best := Path(f"s/setting-{results['best']}/seed-0"))
    assert (best / f"source/{name}.py.txt").read_bytes() == Path(f"{name}.py").read_bytes()
