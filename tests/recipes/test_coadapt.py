"""The schedule of `coadapt`, and what its runs leave behind."""

import json
import shutil
from collections import Counter

import gymnasium as gym
import numpy as np
import pytest

from rlweave import load_policy
from rlweave.cli import main
from rlweave.envs.design import WithDesign
from rlweave.envs.gym.backend import episode_seed
from rlweave.framework import ConfigError
from rlweave.framework.checkpoints import list_checkpoints, read_last_checkpoint
from rlweave.middleware.methods.design import load_design
from rlweave.recipes import preset_config
from rlweave.recipes.coadapt import build
from tests.runs import assert_same_run, differences, tiny_config, train

POINT, CHEETAH = "rlweave/DesignPoint-v0", "rlweave/DesignCheetah-v0"
# An episode a round: designs of 4, 4, 3, 3 and 3 episodes, the first of each the population's.
SHORT = {
    **{"num_envs": 1, "collect_steps": 20, "n_step": 1, "eval_env_steps": None},
    **{"further_designs": 3, "further_episodes": 3, "batch_size": 20, "updates": 1},
    "policy": {"normalize_observations": False},
}


def short(**changes):
    return tiny_config("coadapt", **SHORT).merged(changes)


def records(folder):
    return [*map(json.loads, (folder / "designs.jsonl").read_text().splitlines())]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Its last design is a random one, and not its best."""
    return train(short(further_designs=4), tmp_path_factory.mktemp("coadapt") / "run")


def test_the_papers_preset_is_the_papers_schedule():
    config = preset_config("coadapt", preset="paper")
    assert (config.env, config.env_kwargs, gym.spec(CHEETAH).max_episode_steps) == (
        CHEETAH,
        {},
        1000,
    )
    assert (len(config.fixed_designs), config.fixed_episodes) == (5, 300)
    assert (config.further_designs, config.further_episodes) == (55, 100)
    assert (config.population_episodes, config.population_delay) == (3, 3)
    assert (config.collect_steps, config.updates, config.population_updates) == (1000, 1000, 250)
    assert (config.batch_size, config.population_share, config.search_states) == (256, 0.1, 32)
    assert [*config.swarm.to_dict().values()] == [700, 250, 0.9, 0.5, 0.3]
    expected = {
        **{"hidden_sizes": (200, 200, 200), "gamma": 0.99, "tau": 0.005, "learning_rate": 3e-4},
        **{"temperature": 0.01, "learn_temperature": False, "max_grad_value": 1},
    }
    assert expected.items() <= config.policy.to_dict().items()
    assert config.fixed_designs == preset_config("coadapt", CHEETAH).fixed_designs


def test_fixed_designs_come_first_and_then_the_others_take_turns(finished):
    found = records(finished)
    assert [x["kind"] for x in found] == ["fixed"] * 2 + ["optimized", "random"] * 2
    assert [x["design"] for x in found[:2]] == [[0, 1], [0.5, 0.5]]
    assert [x["env_step"] for x in found] == [80, 160, 220, 280, 340, 400]


def test_who_plays_and_who_learns_from_what(tmp_path, monkeypatch):
    events, task = [], build(short(), tmp_path)
    individual, population = task.objects["policy"], task.objects["source"]

    def spy(name, policy):
        learn, draw_noise = policy.learn, policy.draw_noise

        def learning(batch, **scheduled):
            is_current = np.isclose((batch.obs[:, 1:] + 1) / 2, task.ctx.design, atol=1e-6).all(1)
            events.append((len(task.ctx.designs), name, "learns", tuple(is_current.tolist())))
            return learn(batch, **scheduled)

        def exploring(rng, rows):
            events.append((len(task.ctx.designs), name, "plays", None))
            return draw_noise(rng, rows)

        monkeypatch.setattr(policy, "learn", learning)
        monkeypatch.setattr(policy, "draw_noise", exploring)

    spy("individual", individual)
    spy("population", population)
    with task:
        task.run()
    for design, (rounds, shared) in enumerate([(3, 0), (3, 6), (2, 4), (2, 4), (2, 4)]):
        own = [event[1:3] for event in events if event[0] == design]
        assert own[:21] == [("population", "plays")] * 20 + [("individual", "plays")]
        assert Counter(own[20:]) == Counter(
            {
                ("individual", "plays"): 20 * rounds,
                ("individual", "learns"): rounds,
                ("population", "learns"): shared,
            }
        )
    batches = {
        name: np.array([x[3] for x in events if x[0] > 0 and x[1:3] == (name, "learns")])
        for name in ("individual", "population")
    }
    # Of 20 rows, 18 are from this design, and the population's two may be from any.
    assert batches["individual"][:, :18].all()
    assert not batches["individual"][:, 18:].all()
    assert batches["population"].mean() < 0.5
    assert len(task.objects["first_states"]) == task.ctx.env_episode == 17
    assert task.ctx.train_iter == 12 + 18


@pytest.mark.parametrize("copies", [True, False])
def test_each_design_restarts_the_individual(tmp_path, copies):
    with build(short(copy_population=copies), tmp_path) as task:
        individual, population = (
            task.objects["policy"],
            task.objects["source" if copies else "policy#2"],
        )
        task.run(max_iterations=12)  # two designs, each with a start, four rounds and an end
        before = individual.snapshot()["weights"]
        assert (len(task.ctx.designs), len(task.objects["buffer"])) == (2, 80)
        assert differences(before, population.weights())
        task.run(max_iterations=13)
        assert not differences(individual.weights(), population.weights() if copies else before)
        assert (len(task.objects["buffer"]), individual.critic_optimizer.step) == (0, 0)


@pytest.mark.parametrize(("off", "left"), [("updates", 18), ("population_updates", 12)])
def test_each_kind_of_update_can_be_switched_off(tmp_path, off, left):
    with build(short(**{off: 0}), tmp_path) as task:
        assert task.run().train_iter == left


def test_without_fixed_designs_the_centre_comes_first(tmp_path):
    with build(short(fixed_designs=[], fixed_episodes=2, further_designs=1), tmp_path) as task:
        designs = task.run().designs
    assert [x["kind"] for x in designs] == ["fixed"] * 5 + ["optimized"]
    assert designs[0]["design"] == [0.5, 0.5]
    assert len({tuple(x["design"]) for x in designs[:5]}) == 5


@pytest.mark.parametrize("best", [True, False])
def test_a_policy_is_saved_and_scored_with_its_own_design(finished, best, capsys):
    found = records(finished)
    record = max(found, key=lambda x: x["return"]) if best else found[-1]
    assert max(x["return"] for x in found) > found[-1]["return"]
    assert load_design(finished, best=best) == record["design"]

    def by_hand(seed):
        env, policy = (
            WithDesign(gym.make(POINT), record["design"]),
            load_policy(finished, best=best),
        )
        (obs, _), total = env.reset(seed=episode_seed(seed, 0, 0)), 0.0
        for _ in range(20):
            obs, reward, *_ = env.step(policy.act(obs))
            total += reward
        return total

    assert record["return"] == pytest.approx(by_hand(1_000_000), abs=1e-5)
    capsys.readouterr()
    assert main(["eval", str(finished), "--json", "--episodes", "1", *["--best"] * best]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["design"] == record["design"]
    assert printed["mean_return"] == pytest.approx(by_hand(2_000_000), abs=1e-5)


def test_a_finished_run_tries_no_more_designs(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")
    assert main(["resume", str(folder)]) == 0
    assert records(folder) == records(finished)
    assert read_last_checkpoint(folder)["context"]["env_step"] == 400


@pytest.mark.filterwarnings("error::rlweave.framework.RlweaveWarning")
@pytest.mark.parametrize(
    ("env", "changes", "moments"),
    [
        (POINT, {}, 2),
        pytest.param(POINT, {}, 99, marks=pytest.mark.slow),
        pytest.param(CHEETAH, {"env_kwargs": {"max_episode_steps": 20}}, 4, marks=pytest.mark.slow),
    ],
)
def test_a_run_resumes_exactly_from_the_middle_of_a_design(tmp_path, env, changes, moments):
    config = tiny_config("coadapt", env, further_designs=3, keep_checkpoints=99, **changes)
    whole = train(config.merged({"checkpoint_env_steps": 400 // moments // 2}), tmp_path / "whole")
    count = len(list_checkpoints(whole))
    for kept in sorted({*np.linspace(2, count - 2, moments).astype(int)}):
        # As if it had been killed later on, with records that the checkpoint does not know.
        killed = shutil.copytree(whole, tmp_path / f"killed-{kept}")
        for path in list_checkpoints(killed)[kept:]:
            path.unlink()
        assert main(["resume", str(killed)]) == 0
        assert_same_run(killed, whole)
        assert records(killed) == records(whole)
        assert load_design(killed, best=True) == load_design(whole, best=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env": "Pendulum-v1"}, "Pendulum-v1 has no design_space"),
        ({"fixed_designs": [[0, 0, 0]]}, "give 2 numbers"),
        ({"population_episodes": 3}, "leaves the individual none"),
        ({"vector": "envpool"}, "vector='separate'"),
    ],
)
def test_bad_settings_are_refused_before_the_run(tmp_path, changes, message):
    with pytest.raises(ConfigError, match=message):
        build(short(**changes), tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_preset_finds_a_best_design_that_it_was_not_tuned_on(tmp_path):
    changes = {"env_kwargs": {"best_design": [0.75, 0.35]}, "compile": True}
    last = records(train(preset_config("coadapt", POINT).merged(changes), tmp_path / "run"))[-1]
    assert (last["kind"], last["design"]) == ("optimized", pytest.approx([0.75, 0.35], abs=0.1))
