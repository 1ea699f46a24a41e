import numpy as np
import pytest
from gymnasium import spaces

from rlweave.envs import make_env
from rlweave.framework.errors import ConfigError, EnvError, NonFiniteError
from tests.envs.samples import Counter, InfoMasked, ObsMasked, play, real, vector_of

KINDS = ["separate", "workers", "NextStep", "SameStep", "Disabled"]


def manager(kind, factory, **options):
    if kind in ("separate", "workers"):
        return make_env(factory, 2, workers=int(kind == "workers"), **options)
    return make_env(vector_of([factory] * 2, kind), **options)


def test_episodes_are_numbered_and_summed():
    lengths = iter([2, 3])
    with make_env(lambda: Counter(next(lengths)), 2) as env:
        steps = [env.step(np.zeros(2, int)) for _ in range(6)]
    ids = np.array([step.transition["episode_id"] for step in steps])
    assert ids.T.tolist() == [[0, 0, 2, 2, 4, 4], [1, 1, 1, 3, 3, 3]]
    assert [step.transition["episode_step"][1] for step in steps] == [0, 1, 2, 0, 1, 2]
    assert steps[0].ended is None
    last = steps[-1]
    assert [x.tolist() for x in (last.ended, last.returns, last.lengths)] == [
        [0, 1],
        [3, 6],
        [2, 3],
    ]
    assert env.steps_taken == 12


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("factory", [InfoMasked, ObsMasked])
def test_masks_follow_the_observations(kind, factory):
    with manager(kind, factory) as env:
        steps = real(play(env, 8), 1, "action", "action_mask", "next_action_mask")
    episode = [(0, [1, 0, 0], [0, 1, 0]), (1, [0, 1, 0], [0, 0, 1]), (2, [0, 0, 1], [1, 1, 1])]
    assert steps[:6] == episode * 2


def test_the_mask_key_can_be_changed_or_turned_off():
    with make_env(lambda: ObsMasked("legal"), mask_key="legal") as env:
        assert env.action_mask.tolist() == [[True, False, False]]
    for factory in (InfoMasked, ObsMasked):
        with make_env(factory, mask_key=None) as env:
            assert "action_mask" not in play(env, 1)[0]


def test_a_misspelt_mask_key_is_refused():
    with make_env(InfoMasked, mask_key="legal") as env, pytest.raises(ConfigError, match="'legal'"):
        env.reset()


def test_a_mask_in_the_observation_is_matched_to_the_action_by_key():
    class Nested(Counter):
        def __init__(self):
            super().__init__()
            two, flags = spaces.Discrete(2), spaces.MultiBinary(2)
            self.action_space = spaces.Dict([("b", two), ("a", two)])
            self.observation_space = spaces.Dict(action_mask=spaces.Dict(a=flags, b=flags))

        def observe(self):
            return {"action_mask": {"a": np.int8([1, 0]), "b": np.int8([0, 1])}}

    with make_env(Nested) as env:
        assert env.random_action() == {"a": [0], "b": [1]}


@pytest.mark.parametrize("kind", ["separate", "NextStep", "SameStep"])
def test_an_empty_mask_on_a_live_state_raises(kind):
    with (
        manager(kind, lambda: InfoMasked(length=5)) as env,
        pytest.raises(EnvError, match=r"environment 0 .*no legal action"),
    ):
        play(env, 3)


@pytest.mark.parametrize(("kind", "at"), [("separate", 0), ("separate", 1), ("NextStep", 1)])
def test_a_mask_that_is_only_sometimes_there_raises(kind, at):
    class Sometimes(Counter):
        def info(self):
            return {"action_mask": np.ones(3)} if self.t == at else {}

    with manager(kind, Sometimes) as env, pytest.raises(EnvError, match="from every reset"):
        play(env, 1)


@pytest.mark.parametrize("kind", KINDS)
def test_info_belongs_to_the_step_and_not_to_the_reset_after_it(kind):
    with manager(kind, Counter) as env:
        steps = [x["info"] for x in play(env, 5, ["t", "odd", "never"]) if x["valid"][1]][:4]
    assert [info["t"][1] for info in steps] == [1, 2, 3, 1]
    np.testing.assert_array_equal(
        [info["odd"][1] for info in steps], [[1, -1], [np.nan] * 2, [3, -3], [1, -1]]
    )
    assert np.isnan([info["never"] for info in steps]).all()


def test_info_that_is_no_number_is_refused():
    class Wordy(Counter):
        def info(self):
            return {"word": "hello"}

    with make_env(Wordy) as env, pytest.raises(EnvError, match=r"info\['word'\] cannot be kept"):
        play(env, 1, ["word"])


@pytest.mark.parametrize("wrong", [1.0, np.ones(1), np.ones((1, 2))])
def test_an_observation_of_the_wrong_shape_is_not_broadcast(wrong):
    class Shrinking(Counter):
        def __init__(self):
            super().__init__()
            self.observation_space = spaces.Box(0, 1, (2,))

        def observe(self):
            return wrong if self.t else [0, 0]

    with make_env(Shrinking) as env, pytest.raises(EnvError, match=r"environment 0 .*has shape"):
        play(env, 1)


def test_bad_actions_are_refused_before_they_reach_the_environment():
    with make_env("Pendulum-v1", 2) as env:
        obs = env.obs
        with pytest.raises(EnvError, match=r"need \(2, 1\)"):
            env.step(np.zeros(2))
        with pytest.raises(NonFiniteError, match="action of environment 1"):
            env.step(np.array([[0], [np.nan]]))
        np.testing.assert_array_equal(env.obs, obs)


@pytest.mark.parametrize("count", [1, 300])
def test_only_numbers_that_are_not_finite_are_refused(count):
    with make_env("Pendulum-v1", count) as env:
        for value, torque in ((3.4e38, 2), (-3.4e38, -2)):
            assert (env.step(np.full((count, 1), value)).transition["action"] == torque).all()
        for value in (np.inf, -np.inf, np.nan, -np.nan):
            with pytest.raises(NonFiniteError, match=f"action of environment {count - 1}"):
                env.step(np.r_[np.zeros(count - 1), value][:, None])


def test_after_a_failed_step_new_episodes_begin():
    class FailsOnce(Counter):
        def step(self, action):
            if self is made[1] and self.t == 1 and not failed:
                failed.append(True)
                raise OSError("lost the simulator")
            return super().step(action)

    made, failed = [FailsOnce(), FailsOnce()], []
    with make_env(iter(made).__next__, 2) as env:
        with pytest.raises(EnvError, match=r"environment 1 failed.*lost the simulator"):
            play(env, 2)
        assert real(play(env, 1), 0, "obs", "next_obs", "episode_id") == [(0, 1, 2)]


def test_closing_happens_once_and_later_use_is_refused():
    inner = Counter()
    with make_env(lambda: inner) as env:
        env.close()
    assert inner.closed == 1
    with pytest.raises(EnvError, match="closed"):
        env.step(np.zeros(1))


def test_an_action_without_its_fields_names_them():
    with make_env("rlweave/Moving-v0") as env, pytest.raises(EnvError, match="needs the fields"):
        env.step({})
