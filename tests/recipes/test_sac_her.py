import json

import pytest

from rlweave import load_policy
from rlweave.cli import main
from rlweave.recipes import preset_config
from tests.runs import differences, tiny_config, train

POINT = "rlweave/GoalPoint-v0"


def test_the_preset_is_that_of_sac():
    assert preset_config("sac", POINT).to_dict().items() <= (
        preset_config("sac-her", POINT).to_dict().items()
    )


def test_it_differs_from_sac_only_by_the_relabelling(tmp_path):
    def weights(name, recipe, **changes):
        shared = {"n_step": 1, "env_kwargs": {"radius": 0.3}, "max_env_steps": 150}
        folder = train(tiny_config(recipe, POINT, **shared, **changes), tmp_path / name)
        return load_policy(folder).weights()

    plain = weights("plain", "sac")
    assert not differences(plain, weights("none", "sac-her", goal_share=0))
    assert differences(plain, weights("some", "sac-her"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--env", "Pendulum-v1"], "PendulumEnv is no goal environment"),
        (["--env", POINT, "--n-step", "3"], "set n_step to 1"),
        (["--env", POINT, "--reward-clip", "1"], "clip in compute_reward"),
    ],
)
def test_what_it_cannot_do_is_refused_before_the_run(tmp_path, capsys, flags, message):
    assert main(["train", "sac-her", *flags, "--run-dir", str(tmp_path / "run")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_it_reaches_goals_that_sac_does_not(tmp_path, capsys):
    rates = {}
    for recipe in ("sac", "sac-her"):
        folder = train(preset_config(recipe, POINT), tmp_path / recipe)
        capsys.readouterr()
        assert main(["eval", str(folder), "--episodes", "50", "--json"]) == 0
        rates[recipe] = json.loads(capsys.readouterr().out)["success_rate"]
    assert rates["sac"] < 0.3 < 0.9 < rates["sac-her"]
