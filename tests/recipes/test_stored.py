"""What users kept from a release still opens: runs, policies and generated scripts."""

import re
import runpy
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch

from rlweave import load_policy
from rlweave.cli import main
from rlweave.framework.checkpoints import read_last_checkpoint
from rlweave.framework.files import FORMAT_VERSION
from rlweave.framework.tree import flatten
from rlweave.policies import DQNPolicy
from rlweave.policies.core import format2
from rlweave.policies.core.extra_state import unflattened
from rlweave.recipes import load_config
from tests.runs import differences, logged
from tests.stored.make import RUNS, flat_actions

STORED = Path(__file__).parent.parent / "stored"


@pytest.fixture(params=sorted(STORED.glob("format-*/*/")), ids=lambda path: path.name)
def folder(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "run"))
    return tmp_path / "run"


def learners_in(state):
    if "saved_progress._extra_state" in state or "progress.outline" in state:
        return [state]
    parts = (state[key] for key in sorted(state, key=str) if isinstance(state[key], dict))
    return [learner for part in parts for learner in learners_in(part)]


def as_format_1(state):
    """It had Adam's moments under other names."""
    for key in list(state):
        name, _, part = key.partition("optimizer.state.state.")
        value, (place, _, kind) = state.pop(key), part.partition(".")
        if kind == "step":
            assert value == state.get(f"{name}optimizer.step", value)
        elif part:
            state[f"{name}optimizer.{'mean' if kind == 'exp_avg' else 'square'}_{place}"] = value
        elif not key.endswith("outline"):
            state[key] = value


def test_every_recipe_has_a_stored_run():
    assert {path.name for path in (STORED / f"format-{FORMAT_VERSION}").iterdir()} == set(RUNS)


@pytest.mark.filterwarnings("ignore:.*may round differently", "ignore:this resume is not exact")
def test_a_stored_run_opens_whole(folder):
    known = np.load(folder / "actions.npz")
    actions = flat_actions(load_policy(folder), known["obs"])
    np.testing.assert_allclose(actions, known["actions"], atol=1e-4)
    before, state = logged(folder), read_last_checkpoint(folder)
    # With nothing left to do, a resumed run saves again just what it loaded.
    assert main(["resume", str(folder)]) == 0
    again = read_last_checkpoint(folder)
    # A later release may note more settings and facts than this one had.
    then, now = (each["objects"]["checkpointer"]["settings"] for each in (state, again))
    again["objects"]["checkpointer"]["settings"] = {name: now[name] for name in then}
    is_online = load_config(folder / "config.toml").unit == "env_steps"
    if not is_online:  # an earlier release copied the dataset into the checkpoint
        kept = state["objects"]["buffer"]
        state["objects"]["buffer"] = {key: kept[key] for key in ("pushed", "rng")}
    for learner, later in zip(learners_in(state), learners_in(again), strict=True):
        is_first = not any(key.startswith("meaning.") for key in learner)
        if (packed := learner.get("saved_progress._extra_state")) is not None:
            assert unflattened("progress", later)["state"]["updates"] == packed[0]
        format2.upgraded(learner)
        for key in [x for x in later if re.search(r"(meaning|progress|collect)\.outline$", x)]:
            name = key.removesuffix(".outline")
            then = flatten(unflattened(name, learner)) if key in learner else {}
            now = flatten(unflattened(name, later))
            assert differences(then, {path: now[path] for path in then}) == []
            for part, inner in product((learner, later), [*learner, *later]):
                if inner.startswith(f"{name}."):
                    part.pop(inner, None)
        if is_first:
            as_format_1(later)
            later.update({k: x for k, x in learner.items() if k not in later and not x.any()})
    assert [d for d in differences(state, again) if not d.startswith("/objects/env/")] == []
    further = ["--max-env-steps", "450"] if is_online else ["--max-train-iters", "45"]
    assert main(["resume", str(folder), *further]) == 0
    assert logged(folder)[: len(before) - 1] == before[:-1]
    assert logged(folder)[-1]["train_iter"] > before[-1]["train_iter"]


def test_a_stored_script_still_trains(folder):
    runpy.run_path("script.txt", run_name="__main__")
    assert logged(folder / "scripted")[-1]["train_iter"] > 0


@pytest.mark.filterwarnings("ignore:.*may round differently", "ignore:this resume is not exact")
@pytest.mark.parametrize("name", ["format-1/ppo", "format-2/dqn-images", "format-2/td3-bc"])
def test_an_older_run_goes_on_without_the_newer_defaults(name, tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(STORED / name, tmp_path / "run"))
    config, before = load_config(folder / "config.toml"), load_policy(folder).weights()
    assert not config.policy.normalize_values
    assert config.decay_to == (1 if "td3-bc" in name else 0.5)
    assert main(["resume", str(folder), "--max-train-iters", "100"]) == 0
    after = load_policy(folder)
    assert after.weights().keys() == before.keys() and not after.value_scale.is_on
    epsilons = [each.epsilon for _, each in after.prepare.normalizers()]
    assert epsilons == ([] if "images" in name else [1e-8])


def test_older_weights_switch_off_the_scaling_of_the_policy_that_loads_them():
    stored = load_policy(STORED / "format-2/dqn-images")
    spaces = stored.observation_space, stored.action_space
    policy = DQNPolicy(*spaces, hidden_sizes=(16,))
    assert policy.value_scale.is_on and policy.prepare.normalizers()
    load_policy(STORED / "format-2/dqn-images", into=policy)
    obs = torch.tensor(spaces[0].sample()[None])
    assert torch.equal(policy.q_values(obs), stored.critic(stored.prepare(obs)))
    assert not policy.value_scale.is_on and not policy.prepare.normalizers()
