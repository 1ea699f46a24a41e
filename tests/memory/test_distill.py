"""A student learns a teacher's actions on the student's own steps."""

import gymnasium as gym
import numpy as np
import pytest

import rlweave
from rlweave import OnlineRLContext, Task, load_policy
from rlweave.envs import PrivilegedObservation, make_env
from rlweave.framework import ConfigError
from rlweave.framework.batch import as_arrays
from rlweave.middleware import collector, teacher_labeler
from rlweave.policies import BCPolicy, PPOPolicy
from rlweave.testing import check_middleware
from tests.runs import differences

HIDDEN = ["rlweave.envs:PrivilegedObservation([0, 2])"]


def labelled(teacher):
    env = make_env(
        lambda: PrivilegedObservation(gym.make("Pendulum-v1", max_episode_steps=5), [0, 1]), 2
    )
    student = BCPolicy(env.observation_space, env.action_space)
    return collector(student, env, steps=12, before_step=teacher_labeler(teacher, env))


def recurrent_teacher():
    spaces = gym.make("Pendulum-v1").observation_space, gym.make("Pendulum-v1").action_space
    teacher = PPOPolicy(*spaces, gru_size=4, last_action=True, last_reward=True)
    teacher.fit_normalizer(np.float32([[5, 5, 5], [9, 7, 6]]))
    for weight in teacher.actor.parameters():
        weight.data.add_(0.01)
    return teacher


def test_a_label_is_what_the_teacher_would_do_after_what_the_student_did():
    teacher = recurrent_teacher()
    before = teacher.snapshot()
    steps = as_arrays(
        Task(OnlineRLContext()).use(labelled(teacher)).run(max_iterations=1).trajectories
    )
    for t in range(12):
        last = {"last_action": steps["action"][t - 1, 1], "last_reward": steps["reward"][t - 1, 1]}
        if not steps["episode_step"][t, 1]:
            teacher.reset()
        wanted = teacher.act(steps["obs"]["privileged"][t, 1], **last)
        np.testing.assert_allclose(steps["inference_output"]["label"][t, 1], wanted, atol=1e-5)
    assert len(np.unique(steps["inference_output"]["label"])) > 12
    assert not differences(before, teacher.snapshot())


def test_the_declaration_is_complete():
    assert "label" in check_middleware(labelled(recurrent_teacher())).trajectories.inference_output


class Balancer:
    """A teacher of the user's own, which needs the velocities."""

    def collect(self, obs, deterministic=False):
        return (obs["privileged"][:, 2] + 0.3 * obs["privileged"][:, 3] > 0).long(), None


def test_a_student_without_velocities_balances_and_ppo_goes_on_from_it(tmp_path):
    shared = {
        "wrappers": HIDDEN,
        "quiet": True,
        "preset": "none",
        "eval_env_steps": None,
        "compile": False,
    }
    shared |= {
        "policy": {"gru_size": 16, "last_action": True},
        "env_kwargs": {"max_episode_steps": 100},
    }
    settings = {
        "max_env_steps": 6_000,
        "sequences": 16,
        "sequence_length": 8,
        "burn_in": 4,
        "updates": 8,
    }
    student = rlweave.train(
        "distill",
        env="CartPole-v1",
        teacher=Balancer(),
        run_dir=tmp_path / "a",
        **settings,
        **shared,
    )
    assert student.evaluate(episodes=5)["mean_return"] > 90
    assert load_policy(student.path).act({"policy": np.float32([0, 0.1])}) in (0, 1)
    later = rlweave.train(
        "ppo",
        env="CartPole-v1",
        init_from=student.path,
        run_dir=tmp_path / "b",
        max_env_steps=1,
        **shared,
    )
    assert later.evaluate(episodes=5)["mean_return"] > 90


def test_the_teachers_run_gives_the_environment_and_a_wrong_one_is_refused(tmp_path):
    short = {"max_env_steps": 100, "quiet": True, "compile": False, "eval_env_steps": None}
    teacher = rlweave.train("dqn", env="CartPole-v1", run_dir=tmp_path / "teacher", **short)
    student = rlweave.train("distill", teacher=teacher.path, run_dir=tmp_path / "a", **short)
    assert student.config.env == "CartPole-v1"
    with pytest.raises(ConfigError, match=r"the teacher.*PrivilegedObservation"):
        rlweave.train(
            "distill", env="Acrobot-v1", teacher=teacher.path, run_dir=tmp_path / "b", **short
        )
    with pytest.raises(ConfigError, match="add --teacher"):
        rlweave.train("distill", env="CartPole-v1", run_dir=tmp_path / "c", **short)
