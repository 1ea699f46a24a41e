"""Every stock middleware and combinator, at work inside `check_middleware`."""

import pytest

import rlweave.middleware as stock
from rlweave import chain, every, once, phase, phases, repeat, when
from rlweave.data import PrioritizedReplayBuffer, ReplayBuffer, RolloutStorage
from rlweave.envs import make_env
from rlweave.framework import combinators, linear
from rlweave.framework.declare import walk
from rlweave.policies import Team
from rlweave.testing import FakePolicy, ScriptedEnv, ScriptedWorld, check_middleware

# None of these is given a context.
NOT_MIDDLEWARE = {"middleware", "combinator", "wandb_sink", "several_learners"}
NOT_MIDDLEWARE |= {"DesignContext", "failure_info_keys", "load_design", "for_each_group"}
# These need a particular policy, dataset or cluster, so the module's own tests check them.
CHECKED_APART = {"design", "failure", "latent", "learned_reward", "nest", "restart", "shield"}
CHECKED_APART |= {"curiosity", "hindsight", "initialize", "remote", "teacher", "opponents"}


def env():
    return make_env(lambda: ScriptedEnv([1.0, 5.0, -3.0]), 2)


def steps():
    return stock.collector(FakePolicy(), env(), steps=4, info_keys=["step"])


def episodes():
    return stock.collector(FakePolicy(), env(), episodes=3)


def train():
    return stock.trainer(FakePolicy())


def evaluate():
    return stock.evaluator(FakePolicy(), env(), episodes=2, stop_value=0)


def one_step(policy, env):
    return [stock.inferencer(policy, env), stock.rolloutor(policy, env, RolloutStorage())]


def replay(buffer, **options):
    fetch = stock.data_fetcher(buffer, 4, **options)
    return [steps(), stock.data_pusher(buffer), repeat(fetch, train(), times=2)]


def one_group():
    worlds = make_env(ScriptedWorld, 2, groups={"a": "agent_0", "b": "agent_1"})
    team = Team(worlds, {"a": FakePolicy(), "b": FakePolicy()})
    return [
        stock.collector(team, worlds, steps=4),
        stock.for_group(team, "a", stock.reward_clipper(1)),
    ]


def held_out():
    learner, buffer = FakePolicy(), ReplayBuffer(16)
    learner.on_device, learner.losses = lambda batch: batch, lambda batch: {"loss": 1.0}
    return [steps(), stock.data_pusher(buffer), stock.validator(learner, buffer)]


def did(name):
    return lambda ctx: name in ctx.metrics


def trained(times):
    return lambda ctx: ctx.train_iter == times


def stepped(times):
    return lambda ctx: ctx.env_step == times


# Each case: the name, a pipeline that gives it work, and a sign that the work was done.
CASES = [
    ("inferencer", lambda _: one_step(FakePolicy(), env())[:1], lambda ctx: len(ctx.action) == 2),
    ("rolloutor", lambda _: [repeat(*one_step(FakePolicy(), env()), times=3)], stepped(6)),
    ("collector", lambda _: [repeat(steps(), times=2)], stepped(16)),
    ("collector", lambda _: [episodes()], lambda ctx: len(ctx.episodes) == 3),
    (
        "gae_estimator",
        lambda _: [steps(), stock.gae_estimator(FakePolicy())],
        lambda ctx: "advantage" in ctx.trajectories,
    ),
    (
        "monte_carlo_estimator",
        lambda _: [episodes(), stock.monte_carlo_estimator(FakePolicy())],
        lambda ctx: "returns" in ctx.episodes[0],
    ),
    (
        "reward_normalizer",
        lambda _: [steps(), stock.reward_normalizer(0.9)],
        lambda ctx: ctx.trajectories.reward.max() < 5,
    ),
    (
        "reward_clipper",
        lambda _: [steps(), stock.reward_clipper()],
        lambda ctx: ctx.trajectories.reward.max() == 1,
    ),
    (
        "reward_clipper",
        lambda _: [episodes(), stock.reward_clipper()],
        lambda ctx: ctx.episodes[0].reward.max() == 1,
    ),
    ("data_pusher", lambda _: replay(ReplayBuffer(16)), trained(2)),
    ("data_fetcher", lambda _: replay(ReplayBuffer(16), min_size=16), trained(0)),
    ("data_fetcher", lambda _: replay(PrioritizedReplayBuffer(16)), trained(2)),
    ("trainer", lambda _: replay(ReplayBuffer(16)), did("train/loss")),
    ("epochs", lambda _: [episodes(), stock.epochs(train(), batch_size=4)], trained(3)),
    (
        "epochs",
        lambda _: [steps(), stock.epochs(train(), batch_size=4, sequence_length=2)],
        trained(2),
    ),
    ("evaluator", lambda _: [evaluate()], lambda ctx: ctx.best_eval_value == 3),
    ("epsilon_greedy", lambda _: [stock.epsilon_greedy(env_steps=9)], did("schedule/epsilon")),
    (
        "curriculum",
        lambda _: [stock.curriculum(render_mode=None), steps()],
        lambda ctx: ctx.env_parameters == {"render_mode": None},
    ),
    (
        "score_curriculum",
        lambda _: [stock.score_curriculum(steps(), levels=[{"render_mode": None}], score=1)],
        did("curriculum/level"),
    ),
    ("collect_schedule", lambda _: [stock.collect_schedule(noise=1.0)], did("schedule/noise")),
    (
        "train_schedule",
        lambda _: [stock.train_schedule(rate=linear(1, 0, env_steps=9))],
        did("schedule/rate"),
    ),
    (
        "logger",
        lambda folder: [repeat(steps(), evaluate(), stock.logger(folder, console=False), times=2)],
        lambda ctx: not ctx.metrics,
    ),
    (
        "checkpointer",
        lambda folder: [steps(), evaluate(), stock.checkpointer(folder, env_steps=1)],
        stepped(8),
    ),
    ("for_group", lambda _: one_group(), lambda ctx: ctx.trajectories is not None),
    ("validator", lambda _: held_out(), did("held_out/loss")),
    (
        "score_normalizer",
        lambda _: [evaluate(), stock.score_normalizer(0, 6)],
        lambda ctx: ctx.metrics.summary()["eval/normalized_score"].mean == 50,
    ),
    ("chain", lambda _: [chain(steps())], stepped(8)),
    ("repeat", lambda _: [repeat(steps(), until=stepped(16))], stepped(16)),
    ("every", lambda _: [steps(), every(steps(), env_steps=8)], stepped(16)),
    ("when", lambda _: [when(stepped(0), steps())], stepped(8)),
    ("once", lambda _: [repeat(once(steps()), times=2)], stepped(8)),
    ("phase", lambda _: [phases(phase(steps()))], stepped(8)),
    (
        "phases",
        lambda _: [repeat(phases(phase(steps(), env_steps=8), phase(evaluate())), times=2)],
        did("eval/return"),
    ),
]


def test_every_stock_name_has_a_case():
    framework = {
        name
        for name, value in vars(combinators).items()
        if getattr(value, "__module__", None) == combinators.__name__ and name[0].islower()
    }
    modules = {name: getattr(stock, name).__module__.split(".") for name in stock.__all__}
    core = {name for name, module in modules.items() if CHECKED_APART.isdisjoint(module)}
    assert {name for name, *_ in CASES} == {*core, *framework} - NOT_MIDDLEWARE


@pytest.mark.parametrize(("name", "build", "has_worked"), CASES, ids=[case[0] for case in CASES])
def test_the_declaration_is_complete(name, build, has_worked, tmp_path):
    pipeline = build(tmp_path)
    assert name in {declaration.name for declaration in walk(pipeline)}
    assert has_worked(check_middleware(chain(*pipeline)))
