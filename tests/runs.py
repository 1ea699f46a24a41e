"""Tiny runs of any recipe, and ways to compare their folders."""

import dataclasses
import importlib.util
import json
import subprocess
import sys

import numpy as np
import torch

from rlweave.cli import main
from rlweave.framework.checkpoints import read_last_checkpoint
from rlweave.recipes import RECIPES, preset_config, save_config
from rlweave.recipes.config.env import EnvOptions
from tests.tiny.distill import teacher_for

RLWEAVE = [sys.executable, "-m", "rlweave"]
ONLINE = [name for name, recipe in RECIPES.items() if recipe.config.unit == "env_steps"]

# Each recipe takes the settings that it has. As much state as possible is switched on, and the
# periods are odd, so that checkpoints fall inside episodes and between rows of the log.
TINY = {
    "compile": False,
    "num_envs": 2,
    "collect_steps": 13,
    "collect_episodes": 1,
    "updates": 3,
    "epochs": 2,
    "batch_size": 16,
    "sequence_length": 4,
    "sequences": 3,
    "burn_in": 2,
    "random_steps": 60,
    "buffer_size": 250,
    "n_step": 3,
    "prioritized": True,
    "normalize_rewards": True,
    "epsilon_env_steps": 500,
    "decay_env_steps": 5_000,
    "decay_train_iters": 500,
    "priority_beta_env_steps": 5_000,
    "decay_to": 0.5,
    "eval_env_steps": 250,
    "eval_episodes": 1,
    "log_env_steps": 70,
    "checkpoint_env_steps": 200,
    "policy": {"hidden_sizes": (16,), "normalize_observations": True},
}


def tiny_config(recipe, env=None, **changes):
    config = preset_config(recipe, env or RECIPES[recipe].example_env, preset="none")
    fields = {field.name for field in dataclasses.fields(config)}
    fields -= {"n_step", "prioritized"} if recipe == "distill" else set()
    config = config.merged({k: v for k, v in TINY.items() if k in fields})
    if importlib.util.find_spec(own := f"tests.tiny.{recipe.replace('-', '_')}"):
        config = config.merged(importlib.import_module(own).settings(config.env))
    config = config.merged(changes)
    if recipe == "distill" and config.teacher is None:
        config = config.merged({"teacher": _teacher(config)})
    return config


def _teacher(config, known={}):  # noqa: B006 (so that equal settings give equal configs)
    key = repr([getattr(config, field.name) for field in dataclasses.fields(EnvOptions)])
    if key not in known:
        known[key] = teacher_for(config)
    return known[key]


def train_arguments(config, folder):
    file = folder.with_suffix(".toml")
    save_config(config, file)
    return ["train", "--config", str(file), "--run-dir", str(folder)]


def train(config, folder, *flags):
    assert main([*train_arguments(config, folder), *flags]) == 0
    return folder


def in_new_process(*arguments):
    done = subprocess.run([*RLWEAVE, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "rlweave: warning" not in done.stderr, done.stderr  # such as an inexact resume
    return done


def logged(folder):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in row.items() if not k.startswith("speed/")} for row in rows]


def differences(a, b, where=""):
    if isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
        return [d for key in a for d in differences(a[key], b[key], f"{where}/{key}")]
    if isinstance(a, list | tuple) and isinstance(b, list | tuple) and len(a) == len(b):
        return differences(dict(enumerate(a)), dict(enumerate(b)), where)
    is_same = np.array_equal(a, b) if isinstance(a, np.ndarray | torch.Tensor) else a == b
    return [] if is_same else [where]


def assert_same_run(one, other):
    """Bit for bit: weights, optimisers, buffers, generators, environments and logs."""
    states = [read_last_checkpoint(folder) for folder in (one, other)]
    for state in states:
        assert state["context"]["train_iter"] > 0
        del state["objects"]["logger"]["files"]  # they hold timings
        del state["objects"]["checkpointer"]["run_id"]
    assert differences(*states) == []
    assert logged(one) == logged(other)
