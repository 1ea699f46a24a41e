from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from rlweave import (
    OnlineRLContext,
    Task,
    chain,
    every,
    once,
    phase,
    phases,
    repeat,
    transient,
    when,
)
from rlweave.data import PrioritizedReplayBuffer, ReplayBuffer, RolloutStorage
from rlweave.envs import make_env
from rlweave.framework import ConfigError, WiringError, combinator, middleware
from rlweave.middleware import (
    collect_schedule,
    collector,
    curiosity_rewarder,
    data_fetcher,
    data_pusher,
    epochs,
    epsilon_greedy,
    failure_detector,
    first_state_pusher,
    gae_estimator,
    inferencer,
    reward_clipper,
    reward_normalizer,
    reward_relabeler,
    rolloutor,
    train_schedule,
    trainer,
)
from rlweave.testing import FakePolicy, ScriptedEnv
from tests.framework.helpers import declared


@dataclass(slots=True)
class Mine(OnlineRLContext):
    score: float | None = transient()
    aside: float | None = transient(optional=True)
    notes: list = transient(list)


def parts():
    policy, env, buffer = FakePolicy(), make_env(ScriptedEnv), ReplayBuffer(999)
    fetch, learn = data_fetcher(buffer, 2), trainer(policy)
    return SimpleNamespace(
        policy=policy,
        env=env,
        buffer=buffer,
        collect=collector(policy, env, steps=3),
        play=collector(policy, env, episodes=1),
        infer=inferencer(policy, env),
        step=rolloutor(policy, env, RolloutStorage()),
        push=data_pusher(buffer),
        archive=data_pusher(ReplayBuffer(999)),
        fetch=fetch,
        learn=learn,
        update=chain(fetch, learn),
        gae=gae_estimator(policy),
        epochs=epochs(learn, batch_size=2),
        rate=train_schedule(rate=0.5),
        clip=reward_clipper(),
        relabel=reward_relabeler(lambda *_: 0, data="train_data"),
        bonus=curiosity_rewarder(SimpleNamespace(novelty=abs), 0.9),
        meter=declared("meter", reads="trajectories|episodes", writes="metrics"),
        score=declared("scorer", writes="score"),
        judge=declared("judge", reads="score"),
        note=declared("noter", writes="notes"),
        recall=declared("recaller", reads="notes"),
    )


def odd(ctx):
    return ctx.iteration % 2


def even(ctx):
    return not odd(ctx)


def twice(*steps):
    return repeat(*steps, times=2)


def own_loop(*steps, **declared):
    return combinator(*steps, name="own_loop", **declared)(lambda ctx, run: [run(ctx), run(ctx)])


LATE = [
    ("before trainer", lambda p: [p.update, p.rate]),
    ("before trainer", lambda p: [twice(p.fetch, p.learn, p.rate)]),
    ("before trainer", lambda p: [p.rate, p.update, train_schedule(other=1)]),
    ("before trainer", lambda p: [phases(phase(p.rate, iterations=1), phase(p.update))]),
    ("before trainer", lambda p: [p.update, p.rate, when(odd, p.collect, p.push)]),
    ("before trainer", lambda p: [p.update, declared("mine", writes="train_kwargs")]),
    ("before trainer", lambda p: [p.fetch, p.learn, p.relabel]),
    ("before inferencer", lambda p: [p.collect, epsilon_greedy(env_steps=9), p.push]),
    (
        "before inferencer",
        lambda p: [collector(p.policy, p.env, steps=2, before_step=collect_schedule(noise=1))],
    ),
    (
        "before rolloutor",
        lambda p: [p.infer, p.step, declared("guard", reads="action", writes="action")],
    ),
    ("nothing reads", lambda p: [p.rate, p.fetch, trainer(p.policy, schedules={})]),
    ("before data_pusher", lambda p: [p.collect, chain(p.push), chain(p.clip)]),
    ("before data_pusher", lambda p: [p.collect, middleware(name="x")(p.push), p.clip]),
    ("before data_pusher", lambda p: [p.collect, p.push, failure_detector("fell")]),
    (
        "before data_pusher",
        lambda p: [p.collect, p.push, p.clip, first_state_pusher(ReplayBuffer(9))],
    ),
    ("before keeper", lambda p: [p.collect, declared("keeper", reads="trajectories"), p.clip]),
    ("before epochs", lambda p: [p.collect, p.epochs, p.gae]),
    ("before gae_estimator", lambda p: [p.collect, chain(p.gae), when(odd, p.clip), p.epochs]),
    ("before recaller", lambda p: [p.recall, p.note]),
]
OVERWRITTEN = [
    ("last pass of repeat", lambda p: [twice(p.collect), p.push]),
    ("last pass of repeat", lambda p: [twice(p.play, p.meter), p.push]),
    ("last pass of repeat", lambda p: [twice(p.collect, p.push), p.archive]),
    ("last pass of repeat", lambda p: [twice(p.collect, p.gae), p.epochs]),
    ("last pass of repeat", lambda p: [repeat(p.collect, until=odd), p.push]),
    ("last pass of repeat", lambda p: [twice(p.fetch), p.learn]),
    ("last pass of repeat", lambda p: [twice(p.infer), p.step]),
    ("last pass of epochs", lambda p: [p.collect, epochs(batch_size=2), p.learn]),
    ("last pass of epochs", lambda p: [p.collect, p.epochs, trainer(FakePolicy(), name="b")]),
    ("last pass of own_loop", lambda p: [own_loop(p.collect, passes="many"), p.push]),
    ("last pass of repeat", lambda p: [twice(p.score), p.judge]),
    ("between them", lambda p: [chain(p.collect), chain(p.play), p.push]),
    ("between them", lambda p: [p.collect, p.clip, p.collect, p.push]),
    ("between them", lambda p: [p.collect, when(odd, p.collect), p.push]),
    ("between them", lambda p: [once(p.play), every(p.collect, iterations=2), p.push]),
    ("replace the train_data", lambda p: [p.fetch, p.fetch, p.learn]),
    ("replace the train_data", lambda p: [p.collect, p.fetch, p.epochs]),
    ("replace the train_kwargs.rate", lambda p: [p.rate, train_schedule(rate=1), p.update]),
    (
        "replace the trajectories.reward",
        lambda p: [p.collect, p.bonus, reward_relabeler(max), p.push],
    ),
    ("replace the score", lambda p: [p.score, p.score, p.judge]),
]
UNREAD = [
    ("out of every", lambda p: [p.collect, every(p.push, env_steps=30)]),
    ("out of every", lambda p: [p.collect, p.meter, every(p.gae, p.epochs, iterations=4)]),
    ("out of once", lambda p: [p.collect, once(p.push)]),
    ("go without it", lambda p: [once(p.rate), p.update]),
    ("go without it", lambda p: [every(epsilon_greedy(env_steps=9), env_steps=9), p.collect]),
    ("follow it with data_pusher", lambda p: [p.collect, p.push, p.play]),
    (
        "follow it with data_pusher",
        lambda p: [phases(phase(p.collect, iterations=1), phase(p.collect, p.push))],
    ),
]
USED_UP = [
    ("several passes of repeat", lambda p: [p.collect, twice(p.push, p.fetch, p.learn)]),
    ("several passes of repeat", lambda p: [twice(every(p.collect, iterations=2), p.push)]),
    ("several passes of repeat", lambda p: [twice(when(odd, p.collect), p.clip, p.push)]),
    ("several passes of repeat", lambda p: [p.collect, twice(reward_normalizer(0.9)), p.push]),
    ("several passes of repeat", lambda p: [p.collect, twice(p.push, p.collect, p.push)]),
    ("several passes of repeat", lambda p: [p.infer, twice(p.step)]),
    ("several passes of repeat", lambda p: [p.collect, twice(failure_detector("fell")), p.push]),
    ("several passes of epochs", lambda p: [p.collect, epochs(p.push, p.learn, batch_size=2)]),
    ("a second time", lambda p: [p.collect, p.push, data_pusher(p.buffer)]),
    ("a second time", lambda p: [p.collect, p.push, when(odd, p.play), p.push]),
]


@pytest.mark.parametrize(("words", "build"), [*LATE, *OVERWRITTEN, *UNREAD, *USED_UP])
def test_row_38_a_lost_write_is_refused_before_the_first_step(words, build):
    p = parts()
    with pytest.raises(WiringError, match=words):
        Task(Mine()).use(*build(p)).run(max_iterations=1)
    assert not p.policy.collect_calls + p.policy.learn_calls


@pytest.mark.parametrize(
    "build",
    [
        lambda p: [twice(p.collect, p.clip, p.push), p.meter],
        lambda p: [p.collect, p.push, every(p.archive, iterations=3)],
        lambda p: [every(p.collect, iterations=2), p.push],
        lambda p: [once(p.collect, p.push), p.collect, p.push],
        lambda p: [when(odd, p.collect), when(even, p.collect), p.push],
        lambda p: [twice(when(odd, p.collect), when(even, p.collect), p.push)],
        lambda p: [p.collect, when(odd, p.push), when(even, p.push)],
        lambda p: [twice(phases(phase(p.collect, iterations=1), phase(p.collect)), p.push)],
        lambda p: [own_loop(p.collect, p.push)],
        lambda p: [twice(p.collect, p.push, p.collect, p.push)],
        lambda p: [p.collect, lambda ctx: p.buffer.push(ctx.trajectories), p.collect, p.push],
    ],
)
def test_row_38_what_is_let_through_stores_each_step_once(build):
    p = parts()
    ctx = Task(Mine()).use(*build(p)).run(max_iterations=4)
    stored = p.buffer[:]
    steps = set(zip(stored.episode_id.tolist(), stored.episode_step.tolist(), strict=True))
    assert len(steps) == len(p.buffer) == ctx.env_step > 0


def afterwards(ctx):
    yield


@pytest.mark.parametrize(
    "build",
    [
        lambda p: [p.collect],
        lambda p: [p.rate, when(odd, train_schedule(rate=1)), p.update],
        lambda p: [p.rate, train_schedule(other=1), p.update],
        lambda p: [p.update, p.rate, p.update],
        lambda p: [every(p.rate, p.update, iterations=2)],
        lambda p: [p.rate, once(train_schedule(rate=0)), p.update],
        lambda p: [p.rate, lambda ctx: None],
        lambda p: [p.fetch, twice(p.learn)],
        lambda p: [twice(p.fetch, p.learn), trainer(FakePolicy(), name="second")],
        lambda p: [p.collect, twice(p.gae, p.epochs)],
        lambda p: [p.collect, p.push, p.clip, p.archive],
        lambda p: [p.collect, when(odd, p.gae, p.epochs)],
        lambda p: [afterwards, p.collect, p.push, p.clip],
        lambda p: [data_fetcher(PrioritizedReplayBuffer(9), 2), p.learn, p.learn],
        lambda p: [repeat(p.score, until=lambda ctx: ctx.score > 1), p.judge],
        lambda p: [p.score, twice(p.judge, p.score)],
        lambda p: [p.score, p.judge, p.score],
        lambda p: [*[declared("w", writes="aside")] * 2, declared("r", reads="aside")],
        lambda p: [p.note, p.note, p.recall],
        lambda p: [own_loop(p.collect, writes="trajectories"), p.push],
        lambda p: [own_loop(p.update, writes="train_kwargs")],
    ],
)
def test_row_38_a_sound_order_is_not_refused(build):
    assert Task(Mine()).use(*build(parts())).check() is None


def test_row_38_a_pusher_takes_each_buffer_once():
    with pytest.raises(ConfigError, match="each buffer once"):
        data_pusher(*[ReplayBuffer(9)] * 2)
