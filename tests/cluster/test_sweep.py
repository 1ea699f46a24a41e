"""`rlweave sweep` on a real Ray."""

import json
import signal
import subprocess
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

from rlweave.framework.checkpoints import read_last_checkpoint
from rlweave.recipes import load_config
from rlweave.runs.sweeps.results import Setting
from rlweave.runs.sweeps.space import Choices, Span
from tests.cli.conftest import TINY_PPO, cli  # noqa: F401
from tests.cluster.test_across_nodes import nodes  # noqa: F401
from tests.cluster.toys import wait_until
from tests.runs import RLWEAVE, assert_same_run

# ruff: noqa: F811

WAGE = (
    *("ppo", "--env", "tests.cluster.wages:Wage-v0", *TINY_PPO[3:], "--seeds", "4"),
    *("--eval-episodes", "1", "--eval-env-steps", "None"),
)
# Each run takes the whole of the shared cluster, so one worker process serves them all.
ONE_WORKER = ("--cpus-per-run", "4", "--parallel-settings", "1")


def results(folder):
    found = json.loads(Path(folder, "results.json").read_text())
    return found["best"], {row["setting"]: row for row in found["settings"]}


def steps(folder):
    return read_last_checkpoint(folder)["context"]["env_step"]


def test_a_search_ends_with_the_best_setting_across_seeds(cli, local_ray):
    Path("s/setting-9/seed-0").mkdir(parents=True)
    for name in ("setting-9/seed-0/metrics.jsonl", "results.json", "notes.txt"):
        Path("s", name).write_text("from before")
    search = "--search", "env-kwargs.kind=steady,lucky,broken,shaky", "--early-stopping"
    done = cli("sweep", *WAGE, *ONE_WORKER, *search, "--run-dir", "s", "--overwrite")

    assert done.out.splitlines()[:5] == [
        "setting  env_kwargs.kind   IQM  95% interval  worst seed  status",
        "      4            shaky  22.0             -        20.0  best",
        "      1           steady  12.0             -        10.0  finished",
        "      2            lucky  3.00             -        1.00  stopped at 25%",
        "      3           broken     -             -           -  failed",
    ]
    best, rows = results("s")
    assert best == 4 and Path("died").exists()  # one of its workers was killed on the way
    assert [run["score"] for run in rows[3]["runs"]] == [500, None, 500, 500]
    assert "seed 1: EnvError" in done.err and "the till is empty" in done.err
    assert "Traceback" in Path("s/setting-3/seed-1/error.txt").read_text()
    assert {steps(f"s/setting-2/seed-{seed}") for seed in range(4)} == {32}
    assert Path("s/sweep.png").read_bytes().startswith(b"\x89PNG")
    assert Path("s/notes.txt").exists() and not Path("s/setting-9").exists()

    assert load_config("s/best/config.toml").env_kwargs == {"kind": "shaky"}
    cli("train", "--config", "s/best/config.toml", "--seed", "2", "--run-dir", "again")
    assert_same_run(Path("again"), Path("s/setting-4/seed-2"))
    scored = {path: path.stat().st_mtime_ns for path in Path("s").rglob("scores.json")}
    assert cli("resume", "s").out == done.out
    assert {path: path.stat().st_mtime_ns for path in scored} == scored
    cli("resume", "s/setting-2/seed-0")
    assert steps("s/setting-2/seed-0") == 128
    assert "mean return" in cli("eval", "s/setting-3/seed-0").out
    assert "16 runs" in cli("plot", "s").out


def test_runs_that_fit_no_machine_are_refused_and_the_old_sweep_stays(cli, local_ray):
    Path("s").mkdir()
    Path("s/results.json").write_text("from before")
    done = cli("sweep", *WAGE, "--cpus-per-run", "99", "--run-dir", "s", "--overwrite", code=1)
    assert "lower --cpus-per-run" in done.err
    assert Path("s/results.json").read_text() == "from before"


def searched(space, count, outcome, refuse=lambda values: None, earlier=None):
    """The settings that the searcher proposes, when each ends as `outcome` says."""
    from rlweave.runs.sweeps.search import SettingSearcher, quiet_libraries

    settings, ended = [], []

    def begin(values):
        settings.append(Setting(len(settings) + 1, values, {0: Path()}, error=refuse(values)))
        return settings[-1]

    with quiet_libraries():
        searcher = SettingSearcher(space, count, 0, begin, ended.append, (earlier or {}).get)
        for name in map(str, range(count)):
            if searcher.suggest(name) == searcher.FINISHED:
                break
            share, score = outcome(**settings[-1].values)
            searcher.on_trial_complete(name, {"share": share, "stage": 1, "runs": [[score]]})
    assert ended == settings and len(settings) == count
    return settings


def test_the_search_closes_in_on_the_peak_and_is_not_lured_by_stopped_settings():
    settings = searched(
        {"x": Span(0.0, 1.0, False)}, 40, lambda x: (0.25, 99) if x > 0.6 else (1, -abs(x - 0.2))
    )
    # At random, 4 of 20 would be this near.
    assert sum(abs(each.values["x"] - 0.2) < 0.1 for each in settings[20:]) >= 10


def test_no_setting_is_tried_twice():
    space = {"a": Choices(((8,), (8, 8), None)), "b": Span(1, 5, True)}
    settings = searched(space, 14, lambda a, b: (1, b))
    assert len({tuple(each.values.values()) for each in settings}) == 14


def test_a_resumed_search_keeps_its_settings_and_goes_on_as_an_unbroken_one():
    space = {"a": Choices(((8,), (8, 8))), "x": Span(0.0, 1.0, False)}

    def values(earlier):
        settings = searched(space, 12, lambda a, x: (1, x), earlier=earlier)
        return [json.loads(json.dumps(each.values)) for each in settings]

    whole = values({})
    assert values(dict(enumerate(whole[:10], 1))) == whole
    assert values({2: {"a": [8, 8], "x": 0.5}})[1] == {"a": [8, 8], "x": 0.5}


@pytest.mark.parametrize("bad", [{1}, {2, 3}, {1, 2, 3}])
def test_values_that_do_not_go_together_fail_alone(bad):
    refuse = lambda values: "no" if values["x"] in bad else None  # noqa: E731
    settings = searched({"x": Span(1, 3, False)}, 3, lambda x: (1, x), refuse)
    assert [each.status for each in settings] == [
        "failed" if x in bad else "finished" for x in (1, 2, 3)
    ]


@pytest.mark.slow
def test_a_seed_that_always_kills_its_worker_loses_no_other(cli, local_ray):
    done = cli("sweep", *WAGE, *ONE_WORKER, "--env-kwargs", "kind=doomed", code=1)
    assert "seed 1: WorkerCrashedError" in done.err and "no setting finished" in done.err
    (folder,) = Path("runs").iterdir()
    assert folder.name == "sweep-ppo-tests.cluster.wages-Wage-v0"
    assert [steps(folder / f"setting-1/seed-{seed}") for seed in (0, 2, 3)] == [128] * 3
    assert not (folder / "best").exists()


@contextmanager
def started(*flags):
    command = [*RLWEAVE, "sweep", *TINY_PPO, *flags, "--run-dir", "s"]
    # A shell's background job hands down a SIGINT that is ignored.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=heed) as sweep:
        try:
            yield sweep
        finally:
            sweep.terminate()


def wait_for_checkpoints(sweep, runs):
    deadline = time.monotonic() + 300
    while len({path.parent for path in Path("s").glob("*/*/checkpoints/*.pt")}) < runs:
        assert sweep.poll() is None and time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.slow
def test_ctrl_c_ends_the_runs_side_by_side_and_reports(cli, no_ray):
    flags = ("--max-env-steps", "1e9", "--checkpoint-env-steps", "64", "--seeds", "2")
    with started(*flags, "--cpus", "2", "--search", "epochs=1..2", "--settings", "1") as sweep:
        wait_for_checkpoints(sweep, runs=2)
        sweep.send_signal(signal.SIGINT)
        assert "interrupted" in sweep.communicate(timeout=120)[0]
    assert sweep.returncode == 130
    assert results("s")[1][1]["status"] == "interrupted"
    further = steps("s/setting-1/seed-1") + 64
    cli("resume", "s/setting-1/seed-1", "--max-env-steps", further)
    assert steps("s/setting-1/seed-1") == further


@pytest.mark.slow
def test_a_sweep_on_a_given_cluster_outlives_the_machine_that_it_was_training_on(cli, nodes):
    # Only the added machines are large enough for a run.
    first = nodes.add_node(num_cpus=3)
    config = ("--max-env-steps", "2048", "--checkpoint-env-steps", "64", "--eval-env-steps", "None")
    flags = ("--seeds", "1", "--cpus-per-run", "3", "--ray-address", nodes.address)
    # A worker trains on for a second after its node has gone, which is enough for this whole run.
    # So the environment holds it at one step, and only the next worker gets further.
    gate = ("--wrappers", f"tests.cluster.wages:Gate({str(Path.cwd())!r})")
    with started(*config, *flags, *gate) as sweep:
        wait_until(Path("reached").exists, 300)
        assert 0 < steps("s/setting-1/seed-0") < 2048
        nodes.remove_node(first, allow_graceful=False)
        nodes.add_node(num_cpus=3)
        assert "finished" in sweep.communicate(timeout=600)[0]
    assert sweep.returncode == 0
    assert load_config("s/best/config.toml").ray_address is None
    cli("train", "--config", "s/best/config.toml", "--run-dir", "again", "--trust-code")
    assert_same_run(Path("again"), Path("s/setting-1/seed-0"))


@pytest.mark.slow
def test_a_search_that_is_killed_ends_as_an_unbroken_one(cli, local_ray):
    search = ("--search", "policy.learning-rate=1e-4..1e-1:log", "--settings", "4", "--seeds", "1")
    flags = (*search, *ONE_WORKER, "--max-env-steps", "1024", "--checkpoint-env-steps", "64")
    flags += ("--ray-address", local_ray.get_runtime_context().gcs_address)
    with started(*flags) as sweep:
        wait_for_checkpoints(sweep, runs=3)
        sweep.kill()
    assert len(results("s")[1]) < 4
    cli("resume", "s", "--trust-code")
    cli("sweep", *TINY_PPO, *flags, "--run-dir", "whole")
    assert results("s") == results("whole")
    for number in range(1, 5):
        assert_same_run(*(Path(x, f"setting-{number}/seed-0") for x in ("s", "whole")))
