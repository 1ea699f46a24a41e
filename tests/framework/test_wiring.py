import pytest

from rlweave import (
    Context,
    OfflineRLContext,
    OnlineRLContext,
    Task,
    chain,
    every,
    once,
    phase,
    phases,
    repeat,
    when,
)
from rlweave.data import PrioritizedReplayBuffer, ReplayBuffer, WeightedMix
from rlweave.envs import make_env
from rlweave.framework import WiringError, middleware
from rlweave.middleware import (
    collector,
    data_fetcher,
    data_pusher,
    epochs,
    gae_estimator,
    monte_carlo_estimator,
    reward_clipper,
    reward_normalizer,
    trainer,
)
from rlweave.testing import FakePolicy, ScriptedEnv
from tests.framework.helpers import declared, run


class NeedsAdvantage(FakePolicy):
    reads = ("advantage",)


def collect(**unit):
    return collector(FakePolicy(), make_env(ScriptedEnv), **unit)


def learn():
    return trainer(FakePolicy())


def ppo_epochs():
    return epochs(trainer(NeedsAdvantage()), batch_size=2)


def fetch(kind=ReplayBuffer):
    return data_fetcher(kind(8), 2)


def refusal(*steps, ctx=None):
    """The wiring check's message, or None."""
    try:
        Task(ctx or OnlineRLContext()).use(*steps).check()
    except WiringError as error:
        return str(error)
    return None


def test_a_refusal_comes_before_the_first_step():
    env = make_env(ScriptedEnv)
    with pytest.raises(WiringError) as caught:
        run(collector(FakePolicy(), env, steps=1), learn())
    assert str(caught.value) == (
        "trainer reads train_data, which nothing before it writes; add data_fetcher"
    )
    assert env.steps_taken == 0


FIXES = {
    "move data_fetcher before trainer": lambda: [repeat(learn(), fetch(), times=2)],
    "move collector before data_pusher": lambda: [data_pusher(ReplayBuffer(8)), collect(steps=1)],
    "add gae_estimator or monte_carlo_estimator before epochs": lambda: [
        collect(steps=2),
        ppo_epochs(),
    ],
    "move gae_estimator before trainer": lambda: [
        collect(steps=2),
        ppo_epochs(),
        gae_estimator(FakePolicy()),
    ],
    "add collector(steps=…)": lambda: [reward_normalizer(0.9), gae_estimator(FakePolicy())],
    "add collector(episodes=…)": lambda: [
        collect(steps=2),
        reward_clipper(),
        monte_carlo_estimator(gamma=0.9),
    ],
    "add trainer": lambda: [fetch(PrioritizedReplayBuffer)],
    "move trainer into the chain of data_fetcher": lambda: [
        chain(fetch(PrioritizedReplayBuffer)),
        learn(),
    ],
    "add data_fetcher": lambda: [phases(phase(fetch(), iterations=1), phase(learn()))],
    "add a middleware that declares writes='obs.goal'": lambda: [
        declared("writer", writes="obs"),
        declared("reader", reads="obs.goal"),
    ],
}


@pytest.mark.parametrize("fix", FIXES)
def test_the_message_names_the_fix(fix):
    assert refusal(*FIXES[fix]()).endswith(f"; {fix}")


SOUND = {
    "undeclared writer": lambda: [lambda ctx: None, ppo_epochs()],
    "nested undeclared writer": lambda: [every(lambda ctx: None, iterations=2), learn()],
    "kept fields": lambda: [declared("r", reads=("env_step", "best_eval_value", "metrics"))],
    "dictionaries": lambda: [declared("r", reads=("train_kwargs.rate", "collect_kwargs"))],
    "conditional write": lambda: [when(bool, fetch()), learn()],
    "write in once": lambda: [once(fetch()), learn()],
    "write in a phase": lambda: [phases(phase(fetch(), iterations=1), phase()), learn()],
    "gae": lambda: [collect(steps=2), gae_estimator(FakePolicy()), ppo_epochs()],
    "returns": lambda: [collect(episodes=1), monte_carlo_estimator(gamma=1), ppo_epochs()],
    "any leaf": lambda: [declared("w", writes="trajectories.*"), ppo_epochs()],
    "a leaf writes its field": lambda: [declared("w", writes="train_data.obs"), learn()],
    "priorities": lambda: [repeat(fetch(PrioritizedReplayBuffer), learn(), times=2)],
    "a fetcher declared again": lambda: [
        middleware(name="mine")(fetch(PrioritizedReplayBuffer)),
        learn(),
    ],
    "a mix without priorities": lambda: [
        data_fetcher(WeightedMix({"a": ReplayBuffer(8)}, {"a": 1}), 2),
        declared("learn", reads="train_data"),
    ],
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_pipeline_is_not_refused(name):
    assert refusal(*SOUND[name]()) is None


def test_an_undeclared_function_excuses_only_what_follows_it():
    assert "trainer reads train_data" in refusal(learn(), lambda ctx: None)


def test_a_field_that_was_given_counts_as_written():
    assert refusal(learn(), ctx=OfflineRLContext(train_data={})) is None


def test_a_misspelt_declaration_is_named():
    assert refusal(declared("mine", writes="trajectorys.x")) == (
        "mine declares 'trajectorys', which is no field of OnlineRLContext; "
        "did you mean 'trajectories'?"
    )
    assert "no field of Context" in refusal(every(env_steps=5), ctx=Context())


def test_a_collection_must_be_read_before_the_next_replaces_it():
    policy, env, buffer = FakePolicy(), make_env(lambda: ScriptedEnv([1, 1, 1])), ReplayBuffer(99)
    by_steps, by_episodes = collector(policy, env, steps=3), collector(policy, env, episodes=1)
    with pytest.raises(WiringError, match="put data_pusher between them"):
        Task(OnlineRLContext()).use(by_steps, by_episodes, data_pusher(buffer)).check()
    task = Task(OnlineRLContext()).use(by_steps, data_pusher(buffer))
    ctx = task.use(by_episodes, data_pusher(buffer)).run(max_iterations=1)
    assert len(buffer) == ctx.env_step == 6


def test_rewards_must_not_change_after_their_last_use():
    def check(*steps):
        Task(OnlineRLContext()).use(collect, *steps).check()

    policy, push = FakePolicy(), data_pusher(ReplayBuffer(9))
    collect = collector(policy, make_env(ScriptedEnv), steps=3)
    bonus = middleware(reads="trajectories", writes="trajectories.reward")(lambda ctx: None)
    for user, name in ((push, "data_pusher"), (gae_estimator(policy), "gae_estimator")):
        with pytest.raises(WiringError, match=f"move it before {name}"):
            check(user, bonus)
        check(user, bonus, user)
        check(user, collect, bonus)
