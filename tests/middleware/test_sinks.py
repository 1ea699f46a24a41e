"""Weights & Biases only ever runs offline here, with its files under tmp_path."""

import json
import os
import struct
import sys

import pytest

from rlweave import OnlineRLContext, Task
from rlweave.cli import main
from rlweave.framework import ConfigError
from rlweave.middleware import logger, wandb_sink

TRAIN = "train ppo --env CartPole-v1 --max-env-steps 1 --epochs 1 --wandb-project".split()  # noqa: SIM905


@pytest.fixture
def offline(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true", "CONSOLE": "off"}
    # Without its system monitor, it has nothing that asks about the machine that it is on.
    settings |= {f"X_DISABLE_{part}": "true" for part in ("STATS", "META", "MACHINE_INFO")}
    settings |= {f"{x}_DIR": str(tmp_path / x) for x in ("CONFIG", "CACHE", "DATA", "ARTIFACT")}
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.chdir(tmp_path)
    import wandb

    assert wandb.setup().settings.mode == "offline"
    yield
    wandb.teardown()


def records(path, kind):
    """Read a small offline log: a 7-byte header, then records after a checksum, length and type."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, found = path.read_bytes(), 7, []
    while place < len(data):
        _, length, _ = struct.unpack_from("<IHB", data, place)
        record = Record.FromString(data[place + 7 : place + 7 + length])
        found += [getattr(record, kind)] * record.HasField(kind)
        place += 7 + length
    return found


def history(path):
    return [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in row.item}
        for row in records(path, "history")
    ]


def count(ctx):
    ctx.env_step += 10
    ctx.metrics.add("score", ctx.env_step / 2)


def test_rows_arrive_at_their_steps(offline, tmp_path):
    sink = wandb_sink(tmp_path / "run", project="tests")
    log = logger(tmp_path / "run", env_steps=10, sinks=[sink], console=False)
    with Task(OnlineRLContext()).use(count, log) as task:
        task.run(max_env_steps=30)
    (path,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    assert [(row["_step"], row["score"]) for row in history(path)] == [(10, 5), (20, 10), (30, 15)]
    assert records(path, "exit")


def test_a_resumed_run_keeps_its_id(offline, tmp_path):
    for folder in ("a", "a", "b"):
        sink = wandb_sink(tmp_path / folder, project="tests")
        sink({"iteration": 1})
        sink.close()
        sink.close()
    ids = [
        {records(path, "run")[0].run_id for path in tmp_path.glob(f"{x}/wandb/offline*/*.wandb")}
        for x in "ab"
    ]
    assert [len(found) for found in ids] == [1, 1]
    assert ids[0] != ids[1]


def test_train_sends_its_config(offline, tmp_path):
    assert main([*TRAIN, "lab", "--run-dir", "run"]) == 0
    (path,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    run = records(path, "run")[0]
    assert (run.project, run.display_name) == ("lab", "run")
    assert {item.key: item.value_json for item in run.config.update}["epochs"] == "1"
    assert "train/loss" in history(path)[0]


def test_a_refused_project_is_a_clear_error(offline, tmp_path):
    with pytest.raises(ConfigError, match="check the project's name"):
        wandb_sink(tmp_path, project="a/b")({"iteration": 1})
    assert main([*TRAIN, "a/b", "--run-dir", "run"]) == 2
    assert not (tmp_path / "run").exists()


def test_a_missing_extra_leaves_no_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.chdir(tmp_path)
    assert main([*TRAIN, "lab"]) == 1
    assert 'pip install "rlweave[wandb]"' in capsys.readouterr().err
    assert not os.listdir(tmp_path)
