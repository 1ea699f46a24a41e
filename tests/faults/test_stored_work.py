"""Nothing trained is replaced unasked, no side file blocks a resume, and no edit slips into one."""

# ruff: noqa: F811
import json
import re
import shutil
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from rlweave import OnlineRLContext, Task
from rlweave.framework import CheckpointError, RlweaveWarning, StateError
from rlweave.framework.checkpoints import list_checkpoints
from rlweave.framework.files import read_file, write_file
from rlweave.middleware import checkpointer, logger
from rlweave.policies.core.loading import read_snapshot
from rlweave.recipes import load_config, save_config
from rlweave.runs.overwrite import run_files, set_aside
from rlweave.runs.sweeps.starting import _replacing_sweep
from rlweave.testing import FakePolicy
from tests.cli.conftest import TINY_PPO, cli  # noqa: F401
from tests.runs import assert_same_run, logged, tiny_config, train

FORMAT_1 = Path(__file__).parents[1] / "stored" / "format-1"
CONFIG = tiny_config("dqn", max_env_steps=260, eval_env_steps=100, checkpoint_env_steps=100)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    home = tmp_path_factory.mktemp("originals")
    train(CONFIG, home / "short")
    train(CONFIG.merged({"max_env_steps": 390}), home / "long")
    return home


@pytest.fixture
def run(originals, tmp_path):
    return shutil.copytree(originals / "short", tmp_path / "run")


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path: path.read_bytes() for path in files}


def scored(folder, scores, **options):
    """A task whose policy has as many updates as iterations, and gets these scores in turn."""
    policy = FakePolicy()

    def evaluate(ctx):
        policy.updates, ctx.eval_value = ctx.iteration + 1, scores[ctx.iteration]
        if ctx.eval_value >= ctx.best_eval_value:
            ctx.best_eval_value = ctx.eval_value
            ctx.best_policy = {"policy": None, "weights": policy.state_dict()}

    saving = checkpointer(folder, policy=policy, **options)
    return Task(OnlineRLContext()).use(evaluate, logger(folder, console=False), saving)


def best(folder):
    return read_snapshot(folder, best=True)["eval_value"]


def test_row_30_a_run_without_its_checkpoints_is_left_as_it_is(cli, run):
    shutil.rmtree(run / "checkpoints")
    before = contents(run)
    assert "no checkpoint" in cli("resume", run, "--max-env-steps", 26, code=1).err
    with pytest.raises(CheckpointError, match="no checkpoint"):
        scored(run, [1]).resume(run, missing_ok=True)
    with pytest.raises(CheckpointError, match="holds another run"):
        Task(OnlineRLContext()).use(checkpointer(run, policy=FakePolicy())).run(max_iterations=1)
    assert contents(run) == before


@pytest.mark.parametrize("period", [2, 9], ids=["after a checkpoint", "before the first"])
def test_row_30_a_best_policy_from_after_the_checkpoint_stays_until_beaten(tmp_path, period):
    with pytest.raises(IndexError):
        scored(tmp_path, [1, 2, 50], iterations=period).run()
    for total, expected in ((4, 50), (5, 50), (6, 60)):
        task = scored(tmp_path, [1, 2, 3, 4, 5, 60], iterations=period)
        task.resume(tmp_path, missing_ok=True).run(max_iterations=total)
        assert best(tmp_path) == expected


def test_row_30_going_back_to_a_checkpoint_keeps_all_that_came_later(tmp_path):
    options = {"iterations": 1, "keep": 9, "snapshots": True}
    kept = set()
    for attempt, total in enumerate((4, 3, 2)):
        task = scored(tmp_path, [0, *range(10 * attempt, 99)], **options)
        if attempt:
            task.resume(list_checkpoints(tmp_path)[0])
        task.run(max_iterations=total)
        now = {
            data for path, data in contents(tmp_path).items() if path.parent.name != "tensorboard"
        }
        assert kept <= now
        names = ("policies/*.pt", "checkpoints/*.pt", "metrics.jsonl")
        kept |= {path.read_bytes() for name in names for path in tmp_path.glob(name)}


def test_row_30_a_refused_folder_keeps_its_log(tmp_path):
    scored(tmp_path, [1, 2]).run(max_iterations=2)
    before = (tmp_path / "metrics.jsonl").read_bytes()
    with pytest.raises(CheckpointError, match="holds another run"):
        scored(tmp_path, [1]).resume(tmp_path / "typo", missing_ok=True).run(max_iterations=1)
    assert (tmp_path / "metrics.jsonl").read_bytes() == before


def test_row_30_a_users_copies_are_never_pruned_or_overwritten(cli, run):
    names = (
        "checkpoints/iteration-0000000001 (copy).pt",
        "policies/iteration-x.pt",
        "policies/a.pt",
    )
    for name in names:
        (run / name).write_text("mine")
    cli("resume", run, "--max-env-steps", 500)
    cli("train", *TINY_PPO, "--run-dir", run, "--overwrite")
    Task(OnlineRLContext()).use(checkpointer(run, overwrite=True)).run(max_iterations=1)
    assert [(run / name).read_text() for name in names] == ["mine"] * 3


def test_row_30_a_total_that_has_been_passed_changes_nothing(cli, run):
    before = contents(run)
    assert "is at 260 already" in cli("resume", run, "--max-env-steps", 26).out
    assert contents(run) == before


def test_row_30_a_run_that_a_killed_overwrite_set_aside_comes_back(cli, run):
    before, killed = contents(run), set_aside(run, run_files, list_checkpoints)
    killed.__enter__()
    assert ".overwritten already holds" in cli("train", *TINY_PPO, "--run-dir", run, code=2).err
    (run / "config.toml").write_text("of the killed attempt")
    with pytest.raises(ZeroDivisionError), set_aside(run, run_files, list_checkpoints):
        raise ZeroDivisionError
    assert contents(run) == before


def test_row_30_a_sweep_is_replaced_only_by_one_that_saves(originals, tmp_path):
    shutil.copytree(originals / "short", tmp_path / "setting-1/seed-0")
    (tmp_path / "results.json").write_text("old")
    before = contents(tmp_path)
    with _replacing_sweep(tmp_path):
        (tmp_path / "results.json").write_text("every run failed")
    assert contents(tmp_path) == before
    with _replacing_sweep(tmp_path):
        shutil.copytree(originals / "short", tmp_path / "setting-2/seed-0")
    assert [path.name for path in tmp_path.iterdir()] == ["setting-2"]


def test_row_30_a_resume_writes_through_no_link(cli, run, tmp_path):
    (mine := tmp_path / "mine").write_text("mine")
    for name in ("log.txt", "tensorboard/events.out.tfevents.0", ".config.toml.partial"):
        (run / name).unlink(missing_ok=True)
        (run / name).symlink_to(mine)
    cli("resume", run, "--max-env-steps", 300)
    assert mine.read_text() == "mine"


def charted(folder):
    events = LegacyEventFileLoader(str(folder / "tensorboard/events.out.tfevents.0")).Load()
    return [event.step for event in events if event.summary.value]


HARMLESS = {
    "crlf": ("metrics.jsonl", lambda data: data.replace(b"\n", b"\r\n")),
    "bom": ("metrics.jsonl", lambda data: b"\xef\xbb\xbf" + data),
    "blank lines": ("metrics.jsonl", lambda data: data.replace(b"\n", b"\n\n")),
    "cut events": ("tensorboard/events.out.tfevents.0", lambda data: data[:-700]),
    "no events": ("tensorboard/events.out.tfevents.0", None),
    "no id": ("run-id.txt", None),
    "id in utf-16": ("run-id.txt", lambda data: data.decode().encode("utf-16")),
    "odd versions": ("versions.json", lambda data: b"[]"),
    "cut latest": ("policies/latest.pt", lambda data: data[:99]),
    "cut best": ("policies/best.pt", lambda data: data[:99]),
}


@pytest.mark.filterwarnings("error::rlweave.framework.RlweaveWarning")
@pytest.mark.parametrize("case", HARMLESS)
def test_row_31_a_changed_side_file_leaves_the_resume_exact(cli, originals, run, case):
    name, change = HARMLESS[case]
    if change:
        (run / name).write_bytes(change((run / name).read_bytes()))
    else:
        (run / name).unlink()
    cli("resume", run, "--max-env-steps", 390)
    assert_same_run(run, originals / "long")
    assert charted(run) == charted(originals / "long")


@pytest.mark.parametrize("rest", [b"", b'{"iteration": 8, "env_'], ids=["short", "torn"])
def test_row_31_a_short_log_lacks_only_its_missing_rows(cli, originals, run, rest):
    save_config(CONFIG.merged({"stop_success": 1}), run / "config.toml")
    lines = (run / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    (run / "metrics.jsonl").write_bytes(b"".join(lines[:2]) + rest)
    with pytest.warns(RlweaveWarning, match="metrics.jsonl is not as the run left it"):
        cli("resume", run, "--max-env-steps", 390)
    whole = logged(originals / "long")
    assert logged(run) == whole[:2] + [row for row in whole if row["env_step"] > 260]


@pytest.mark.filterwarnings("ignore::rlweave.framework.RlweaveWarning")
def test_row_31_a_released_run_resumes_after_a_trip_through_windows(cli):
    run = shutil.copytree(FORMAT_1 / "coadapt", Path("run"))
    names = ("metrics.jsonl", "designs.jsonl")
    before = [(run / name).read_bytes() for name in names]
    for name in (*names, "config.toml", "run-id.txt"):
        (run / name).write_text((run / name).read_text(), "utf-8-sig", newline="\r\n")
    cli("resume", run)
    assert (run / names[1]).read_bytes() == before[1]
    steps = [json.loads(line)["env_step"] for line in before[0].splitlines()]
    assert [row["env_step"] for row in logged(run)] == steps


@pytest.mark.parametrize(
    ("name", "value"),
    {
        "env": "CartPole-v0",
        "env_kwargs": {"sutton_barto_reward": True},
        "wrappers": ("ClipReward(0, 0.5)",),
        "mask_key": None,
        "seed": 1,
        "n_step": 1,
        "reward_clip": 0.5,
        "priority_alpha": 0.1,
    }.items(),
)
@pytest.mark.filterwarnings("ignore:.*CartPole-v0")
def test_row_32_an_edit_that_changes_the_states_meaning_is_refused(cli, run, name, value):
    save_config(CONFIG.merged({name: value}), run / "config.toml")
    before = contents(run)
    assert f"error: {name} was " in cli("resume", run, "--max-env-steps", 390, code=1).err
    assert contents(run) == before


def test_row_32_other_edits_take_effect(cli, run):
    updates = logged(run)[-1]["train_iter"]
    edits = {"max_env_steps": 286, "updates": 7, "batch_size": 8, "log_env_steps": 9}
    save_config(CONFIG.merged(edits), run / "config.toml")
    cli("resume", run)
    assert logged(run)[-1]["train_iter"] == updates + 7


def test_row_32_a_dataset_may_be_moved_but_not_exchanged(cli):
    import h5py

    config = tiny_config("bc", max_train_iters=3)
    run = train(config, Path("run"))
    shutil.copytree(config.dataset, "moved")
    save_config(load_config(run / "config.toml").merged({"dataset": "moved"}), run / "config.toml")
    cli("resume", run, "--max-train-iters", 6)
    with h5py.File("moved/data/main_data.hdf5", "r+") as file:
        file["episode_0/actions"][0] = 0.125
    assert "dataset was " in cli("resume", run, "--max-train-iters", 9, code=1).err


@pytest.mark.filterwarnings("ignore:.*may round differently")
@pytest.mark.parametrize(("name", "value"), [("activation", '"elu"'), ("n_step", "1")])
def test_row_32_a_released_run_is_checked_against_what_it_holds(cli, name, value):
    file = shutil.copytree(FORMAT_1 / "dqn", Path("run")) / "config.toml"
    file.write_text(re.sub(rf"(?m)^{name} = .*", f"{name} = {value}", file.read_text()))
    assert name in cli("resume", "run", code=1).err


def test_row_32_masks_stay_on_in_a_run_whose_checkpoint_holds_no_settings(cli):
    config = tiny_config("ppo", "Taxi-v4", max_env_steps=26)
    (path,) = list_checkpoints(train(config, Path("run")))
    state = read_file(path, "checkpoint")
    state["objects"]["checkpointer"]["settings"] = {}
    write_file(path, "checkpoint", state)
    save_config(config.merged({"mask_key": None}), "run/config.toml")
    assert "mask_key is now None" in cli("resume", "run", code=1).err


def test_row_32_a_hand_built_task_names_its_own_settings(tmp_path):
    scored(tmp_path, [1], settings={"maze": (3, 4), "f": abs}).run(max_iterations=1)
    assert scored(tmp_path, [], settings={"maze": [3, 4], "f": len}).resume(tmp_path).ctx.iteration
    with pytest.raises(StateError, match=r"maze was \[3, 4\] and is now \[4, 3\]"):
        scored(tmp_path, [], settings={"maze": (4, 3)}).resume(tmp_path)
