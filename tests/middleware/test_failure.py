import gymnasium as gym
import pytest

from rlweave import OnlineRLContext, Task
from rlweave.envs import make_env
from rlweave.envs.failures import terminated
from rlweave.framework import ConfigError, RlweaveWarning
from rlweave.middleware import collector
from rlweave.middleware.methods.failure import failure_detector, failure_info_keys
from rlweave.testing import FakePolicy, ScriptedEnv, check_middleware


class EveryOther(ScriptedEnv):
    """Episodes of two steps. Every second one gives `crash`, and the others give no such key."""

    episodes = 0

    def step(self, action):
        *step, info = super().step(action)
        self.episodes += step[2]
        return *step, {**info, "crash": True} if step[2] and self.episodes % 2 == 0 else info


def collected(env=lambda: EveryOther([1, -100]), keys=("crash",), **amount):
    ctx = OnlineRLContext()
    collector(FakePolicy(), make_env(env), info_keys=keys, **amount)(ctx)
    return ctx


def test_an_info_key_marks_the_last_step_and_the_total_runs_on():
    detector = failure_detector("crash")
    ctx = check_middleware(detector, collected(steps=9))
    assert ctx.trajectories.failed[:, 0].nonzero().flatten().tolist() == [3, 7]
    assert ctx.metrics.summary()["episode/failure"][:2] == pytest.approx((4, 0.5))
    detector(ctx)
    assert ctx.metrics.summary()["episode/failures"].mean == 4


def test_whole_episodes_are_marked_too():
    ctx = check_middleware(failure_detector("crash"), collected(episodes=2))
    assert [episode.failed.tolist() for episode in ctx.episodes] == [[False, False], [False, True]]


def test_a_predicate_sees_each_last_transition_and_nothing_else_decides():
    seen = []
    ctx = collected(steps=5)
    failure_detector(lambda last: bool(seen.append(last)))(ctx)
    assert [(last["reward"], last["next_obs"].tolist()) for last in seen] == [(-100, [2])] * 2
    assert not ctx.trajectories.failed.any()


@pytest.mark.parametrize("rule", [terminated, "rlweave.envs.failures:terminated"])
@pytest.mark.parametrize("truncated", [False, True])
def test_a_time_limit_is_no_termination(rule, truncated):
    ctx = collected(lambda: ScriptedEnv(truncated=truncated), failure_info_keys(rule), steps=6)
    failure_detector(rule)(ctx)
    assert ctx.metrics.summary()["episode/failures"].mean == (0 if truncated else 2)


def test_phantom_steps_are_not_failures():
    env = gym.vector.SyncVectorEnv([lambda: EveryOther([1, 1])] * 2)
    ctx = collected(env, steps=7)  # two episodes in each, a phantom step after either, and a step
    failure_detector("crash")(ctx)
    assert ctx.trajectories.failed.nonzero().tolist() == [[4, 0], [4, 1]]


def test_the_total_is_a_part_of_the_runs_state():
    def task():
        collect = collector(FakePolicy(), make_env(ScriptedEnv), steps=3)
        return Task(OnlineRLContext()).use(collect, failure_detector(terminated))

    first, second = task(), task()
    first.run(max_iterations=2)
    second.load_state_dict(first.state_dict())
    assert second.run(max_iterations=5).metrics.summary()["episode/failures"].mean == 5


def test_a_key_that_never_comes_gives_one_warning():
    with pytest.warns(RlweaveWarning, match=r"without info\['crsh'\]") as caught:
        failure_detector("crsh")(collected(keys=["crsh"], steps=100))
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("fell", r"info_keys=\['fell'\]"),
        ("rlweave.envs.failures:absent", "cannot import"),
        ("no such:module", "cannot import"),
        ("math:pi", "is neither"),
        (None, "is neither"),
        (lambda last: None, "True or False"),
        (lambda last: last["next_obs"] > 0, "True or False"),
    ],
)
def test_mistakes_are_named(rule, message):
    with pytest.raises(ConfigError, match=message):
        failure_detector(rule)(collected(steps=2))
