from functools import partial

import numpy as np
import pytest
from gymnasium.vector import VectorWrapper

from rlweave.envs import make_env
from rlweave.framework.errors import RlweaveWarning, StateError
from rlweave.framework.files import read_file, write_file
from tests.envs.samples import Counter, InfoMasked, Saving, Unseeded, play, vector_of

pytestmark = pytest.mark.filterwarnings(
    "error::rlweave.framework.errors.RlweaveWarning",
    "ignore:.*precision lowered",  # from EnvPool's spaces
    "ignore:builtin type .* has no __module__",  # from importing Box2D
)


@pytest.fixture
def assert_resumes(tmp_path):
    def check(build, before=47, after=45, build_again=None):
        with build() as env:
            play(env, before)
            state = env.state_dict()
            expected = play(env, after)  # which must leave `state` as it was
            returns = env.state_dict()["running"]["episode_return"]
        write_file(tmp_path / "env.pt", "env", state)
        with (build_again or build)() as env:
            play(env, 2)
            env.load_state_dict(read_file(tmp_path / "env.pt", "env"))
            np.testing.assert_equal(env.state_dict(), state)  # so it can be saved again
            np.testing.assert_equal(play(env, after), expected)
            np.testing.assert_equal(env.state_dict()["running"]["episode_return"], returns)

    return check


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "HalfCheetah-v5", "LunarLander-v3"])
def test_replay_restores_the_middle_of_an_episode(assert_resumes, name, workers):
    build = partial(make_env, name, 3, env_kwargs={"max_episode_steps": 30})
    assert_resumes(
        partial(build, workers=workers), build_again=partial(build, workers=workers // 2)
    )


def test_masks_and_stacked_frames_are_restored(assert_resumes):
    assert_resumes(lambda: make_env(InfoMasked, 2, wrappers=["FrameStackObservation(2)"]))


def test_atari_is_restored(assert_resumes):
    assert_resumes(lambda: make_env("ALE/Pong-v5"), before=30, after=20)


@pytest.mark.parametrize("before", [3, 5])  # at 3 a phantom step is due
@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_a_vector_environment_is_restored(assert_resumes, mode, before):
    assert_resumes(lambda: make_env(vector_of([InfoMasked] * 2, mode)), before)


@pytest.mark.parametrize("vector", ["native", "envpool"])
def test_vector_cartpoles_are_restored(assert_resumes, vector):
    assert_resumes(lambda: make_env("CartPole-v1", 3, vector=vector))


@pytest.mark.parametrize("workers", [0, 1])
def test_an_environments_own_state_needs_no_replay(assert_resumes, workers):
    options = {"wrappers": ["TimeLimit(30)"], "replay_limit": 1, "workers": workers}
    assert_resumes(lambda: make_env(Saving, 2, **options))


def test_a_vector_environments_own_state_needs_no_replay(assert_resumes):
    class SavingVector(VectorWrapper):
        def state_dict(self):
            return {"t": self.env.get_attr("t")}

        def load_state_dict(self, state):
            self.env.set_attr("t", state["t"])

    assert_resumes(lambda: make_env(SavingVector(vector_of([Counter], "Disabled")), replay_limit=1))


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: make_env(Unseeded, 2), "led somewhere else"),
        (lambda: make_env(vector_of([Unseeded] * 2, "NextStep")), "led somewhere else"),
        (lambda: make_env(lambda: Counter(99), 2, replay_limit=3), "replay_limit=3"),
        (lambda: make_env(lambda: Counter(99), 2, replay_limit=3, workers=1), "replay_limit=3"),
        (lambda: make_env(vector_of([Counter] * 2, "Disabled"), replay_limit=7), "replay_limit=7"),
    ],
)
def test_an_inexact_resume_warns_once_and_starts_new_episodes(build, reason):
    with build() as env:
        old = {id_ for step in play(env, 4) for id_ in step["episode_id"]}
        state = env.state_dict()
    with build() as env:
        with pytest.warns(RlweaveWarning, match=reason) as caught:
            env.load_state_dict(state)
        (step,) = play(env, 1)
    assert len(caught) == 1
    assert step["episode_step"].tolist() == [0, 0]
    assert (step["obs"] % 100 == 0).all()
    assert old.isdisjoint(step["episode_id"])


def test_the_action_log_is_bounded_and_starts_again_with_each_episode(assert_resumes):
    def build():
        return make_env(lambda: Counter(300), replay_limit=20)

    with build() as env:
        kept = []
        for _ in range(299):
            play(env, 1)
            kept.append(sum(map(len, env.state_dict()["running"]["envs"][0]["log"]["actions"])))
    assert kept == [*range(1, 21)] + [0] * 279
    assert_resumes(build, before=320)


def test_state_from_before_the_first_step_loads():
    with make_env("CartPole-v1", seed=1) as env, make_env("CartPole-v1", seed=2) as other:
        other.load_state_dict(env.state_dict())
        np.testing.assert_equal(play(other, 30), play(env, 30))


def test_another_number_of_environments_is_refused():
    with pytest.raises(StateError, match="2 environments, not 3"):
        make_env(Counter, 3).load_state_dict(make_env(Counter, 2).state_dict())
