"""Features meet in seeded draws. Each draw is refused by name, or all that it reports is true."""

import json
import re
import sys

import numpy as np
import pytest

from rlweave import load_policy
from rlweave.cli import main
from rlweave.envs.agents.groups import by_group
from rlweave.framework import ConfigError
from rlweave.framework.batch import as_arrays
from rlweave.framework.tree import flatten, map_leaves
from rlweave.middleware.methods.design import design_of
from rlweave.policies import Team
from rlweave.policies.core.loading import read_snapshot
from rlweave.runs import scoring
from tests.cluster import combinations
from tests.cluster.test_learners import finished
from tests.policies.test_export import session_of
from tests.runs import assert_same_run, differences, logged

QUICK = (0, 1, 2, 4, 300, 301)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# What may be refused, each by the name of the feature that does not fit.
REFUSALS = (
    "cannot have several learners",
    "use vector='separate'",
    "no wrapper may stack",
    "Gymnasium's wrappers work on arrays",
    "requires the observation space to have a shape",
    "compute_reward gives",
    "the action mask has 6 flags",
    "Ray workers take environments with one agent",
    "is for Gymnasium's environments",
    "each needs a policy of its own",
    "failures are told by each episode's last transition",
)


def trained(drawn, folder):
    commands = combinations.commands(drawn, folder)
    if drawn.learners == 1:
        return combinations.run(commands)
    outputs = finished([sys.executable, "-m", combinations.HERE, json.dumps(commands)])
    return json.loads(outputs[0][0].splitlines()[-1])


def check_score(folder, config, capsys, monkeypatch):
    """A saved policy's score is in the log, and `eval` gives it on the same episodes."""
    has_best = (folder / "policies" / "best.pt").exists()  # T-REX must not choose by the reward
    score = read_snapshot(folder, best=has_best)["eval_value"]
    names = "eval/return_mean", "eval/previous_return"
    assert pytest.approx(score) in [row.get(name) for row in logged(folder) for name in names]
    if config.env_kwargs.get("package") == "VecEnv":
        return  # it has no reset, so no episode can be played twice
    monkeypatch.setattr(scoring, "EVAL_SEED_OFFSET", scoring.EVAL_SEED_OFFSET // 2)
    flags = f"--json --trust-code --seed {config.seed} --episodes {config.eval_episodes}"
    flags += " --best" * has_best
    capsys.readouterr()
    assert main(["eval", str(folder), *flags.split()]) == 0, capsys.readouterr().err
    assert json.loads(capsys.readouterr().out)["mean_return"] == pytest.approx(score)


def check_export(folder, config):
    assert main(["export", str(folder), "--trust-code"]) == 0
    whole = load_policy(folder)
    config = scoring.with_design(config, design_of(read_snapshot(folder)))
    with config.merged({"env_workers": 0}).make_env(2) as env:
        for _ in range(3):
            env.step(env.random_action())
        seen, masks = as_arrays(env.obs), env.action_mask
    parts = [("policy", whole, seen, masks)]
    if isinstance(whole, Team):
        seen, masks = by_group(env.groups, seen), by_group(env.groups, masks)
        names = {x: f"policy-{x}" if len(whole) > 1 else "policy" for x in whole}
        parts = [(names[x], whole[x], seen[x], masks.get(x)) for x in whole]
    for name, policy, obs, mask in parts:
        session = session_of(folder / f"{name}.onnx")
        given = {".".join(path): leaf for path, leaf in flatten({"obs": obs}).items()}
        given |= {"action_mask": mask, "last_reward": np.zeros(rows := len(given[min(given)]), "f")}
        given["state"] = np.zeros((rows, policy.state_size), "f")
        outputs = session.run(None, {x.name: given[x.name] for x in session.get_inputs()})
        actions = outputs[:-1] if policy.state_size else outputs
        for row in range(2):
            policy.reset()
            own = None if mask is None else mask[row]
            action = policy.act(map_leaves(lambda x, row=row: x[row], obs), action_mask=own)
            for wanted, got in zip(policy.actions.pick(action), actions, strict=True):
                np.testing.assert_allclose(got[row], wanted, atol=1e-4)


@pytest.mark.parametrize(
    "number", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in range(400)]
)
def test_a_combination_is_refused_by_name_or_is_true(number, tmp_path, capsys, monkeypatch, jax):
    drawn = combinations.draw(number)
    try:
        code, error, warnings = trained(drawn, tmp_path)
    except ConfigError as refusal:  # of the config itself
        code, error = 2, str(refusal)
    if code:
        if not any(words in error for words in REFUSALS):
            pytest.fail(error)
        return
    whole, cut, config = tmp_path / "whole", tmp_path / "cut", drawn.config()
    if config.remote_eval:  # its scores arrive when they are ready
        assert not differences(*(load_policy(x).weights() for x in (whole, cut))) or _says(warnings)
    elif not _says(warnings):
        assert_same_run(whole, cut)
    assert not _says(warnings) or drawn.kind == "simulator"  # only the fakes cannot be saved
    check_score(whole, config, capsys, monkeypatch)
    check_export(whole, config)


def _says(warnings):
    return any(re.search("resume (is not|may not be) exact", each) for each in warnings)
