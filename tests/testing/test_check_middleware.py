import functools
from dataclasses import dataclass, field

import pytest
import torch

from rlweave import OnlineRLContext, chain, every, once, phase, phases, repeat, when
from rlweave.framework import WiringError, as_batch, as_dict, combinator, middleware
from rlweave.testing import CheckError, check_middleware


def rollout():
    reward = torch.tensor([[1.0], [float("nan")]])
    return as_batch({"reward": reward, "obs": {"keys": torch.zeros(2, 1)}})


def faults(step, *args, **fields):
    try:
        check_middleware(step, *args, **fields)
    except CheckError as error:
        return [line.strip() for line in str(error).splitlines()[1:]]
    return []


def declared(function, **declaration):
    return middleware(name="mine", **declaration)(lambda ctx: function(ctx))


def reads(ctx):
    ctx.metrics.add("seen", ctx.trajectories is not None)


def assigns(ctx):
    ctx.eval_value = 1.0


def counts(ctx):
    ctx.env_step += 1


def sets_a_keyword(ctx):
    ctx.train_kwargs["rate"] = 0.5


def adds(ctx):
    ctx.trajectories.bonus = torch.ones(2, 1)


def scales(ctx):
    ctx.trajectories.reward.mul_(2)


def scales_through_numpy(ctx):
    ctx.trajectories.reward.numpy()[0] = 5


def shifts_a_nested_leaf(ctx):
    as_dict(ctx.trajectories)["obs"]["keys"].add_(1)


def removes(ctx):
    del ctx.trajectories.reward


def rebuilds(ctx):
    ctx.trajectories = as_batch(as_dict(ctx.trajectories) | {"bonus": torch.ones(2, 1)})


READ = {"reads": "trajectories"}


@pytest.mark.parametrize(
    ("function", "given", "fault", "keyword", "fix"),
    [
        (reads, {}, "reads trajectories", "reads", "trajectories"),
        (assigns, {}, "assigns eval_value", "writes", "eval_value"),
        (counts, {}, "assigns env_step", "writes", "env_step"),
        (sets_a_keyword, {}, "adds train_kwargs.rate", "writes", "train_kwargs"),
        (adds, READ, "adds trajectories.bonus", "writes", "trajectories.bonus"),
        (scales, READ, "changes trajectories.reward in place", "writes", "trajectories.reward"),
        (removes, READ, "removes trajectories.reward", "writes", "trajectories.reward"),
        (
            scales_through_numpy,
            READ,
            "changes trajectories.reward in place",
            "writes",
            "trajectories.reward",
        ),
        (
            shifts_a_nested_leaf,
            READ,
            "changes trajectories.obs.keys in place",
            "writes",
            "trajectories.obs",
        ),
    ],
)
def test_a_fault_is_named_and_its_fix_works(function, given, fault, keyword, fix):
    found = faults(declared(function, **given), trajectories=rollout())
    assert found == [f"mine {fault}; add {fix!r} to {keyword}"]
    assert faults(declared(function, **given, **{keyword: fix}), trajectories=rollout()) == []


@pytest.mark.parametrize(
    ("function", "writes", "is_enough"),
    [
        (adds, "trajectories.*", True),
        (adds, "trajectories", False),  # a later reader of the leaf would be refused
        (adds, "trajectories.bon", False),
        (scales, "trajectories", True),
        (scales, "trajectories.bonus", False),
        (rebuilds, "trajectories.bonus", True),
        (rebuilds, "trajectories.reward", False),
    ],
)
def test_which_declarations_cover_a_leaf(function, writes, is_enough):
    found = faults(declared(function, **READ, writes=writes), trajectories=rollout())
    assert len(found) == (0 if is_enough else 1)


def test_a_change_to_any_episode_of_a_list_is_seen():
    step = declared(lambda ctx: ctx.episodes[0].reward.zero_(), reads="trajectories|episodes")
    (fault,) = faults(step, episodes=[rollout(), rollout()])
    assert "changes episodes.reward in place" in fault


def test_counters_dictionaries_metrics_and_own_writes_are_free_to_read():
    @middleware(writes="eval_value")
    def step(ctx):
        ctx.eval_value = ctx.env_step + len(ctx.collect_kwargs)
        ctx.metrics.add("value", ctx.eval_value)
        ctx.stop()

    given = OnlineRLContext(env_step=4)
    assert check_middleware(step, given) is given
    assert (given.eval_value, type(given)) == (4, OnlineRLContext)


def test_a_second_half_answers_for_its_own_reads_only():
    def wraps(ctx):
        ctx.train_output = None
        yield
        ctx.metrics.add("loss", ctx.train_output)

    def then(ctx):
        ctx.train_output = ctx.eval_value = 2.0

    assert faults(declared(wraps, writes="train_output"), then=then) == [
        "mine reads train_output after its yield; add 'train_output' to reads_after"
    ]
    fixed = declared(wraps, writes="train_output", reads_after="train_output")
    assert check_middleware(fixed, then=then).metrics.summary()["loss"].mean == 2


def test_reads_after_does_not_cover_the_first_half():
    assert len(faults(declared(reads, reads_after="trajectories"))) == 1


def test_a_batch_that_is_held_over_the_yield_is_still_watched():
    def holds(ctx):
        batch = ctx.trajectories
        yield
        batch.reward.zero_()

    (fault,) = faults(declared(holds, **READ), then=adds, trajectories=rollout())
    assert "changes trajectories.reward" in fault


@pytest.mark.parametrize(
    ("around", "path"),
    [
        (chain, "chain"),
        (once, "once"),
        (lambda step: repeat(step, times=3), "repeat"),
        (lambda step: every(step, iterations=1), "every"),
        (lambda step: when(lambda ctx: True, chain(step)), "when > chain"),
        (lambda step: phases(phase(step)), "phases > phase"),
    ],
)
def test_a_child_is_blamed_and_not_its_combinator(around, path):
    assert faults(around(declared(assigns))) == [
        f"{path} > mine assigns eval_value; add 'eval_value' to writes"
    ]


def test_a_sibling_or_a_parent_cannot_declare_for_a_child():
    children = declared(assigns, writes="eval_value"), declared(lambda ctx: ctx.eval_value)
    parent = combinator(*children, reads="eval_value", name="parent")(lambda ctx, run: run(ctx))
    assert faults(parent) == ["parent > mine reads eval_value; add 'eval_value' to reads"]


def test_a_predicate_counts_as_its_combinator_which_can_be_declared_from_outside():
    step = when(lambda ctx: ctx.eval_value)
    assert faults(step) == ["when reads eval_value; add 'eval_value' to reads"]
    assert faults(middleware(reads="eval_value")(step)) == []
    child = declared(assigns, writes="eval_value")
    assert faults(repeat(child, until=lambda ctx: ctx.eval_value)) == []


def test_a_plain_function_is_told_all_that_it_should_declare():
    assert faults(adds, trajectories=rollout()) == [
        "adds reads trajectories; add 'trajectories' to reads",
        "adds adds trajectories.bonus; add 'trajectories.bonus' to writes",
    ]


@pytest.mark.parametrize("slots", [True, False])
def test_the_users_own_fields_are_watched(slots):
    @dataclass(slots=slots)
    class Mine(OnlineRLContext):
        history: list = field(default_factory=lambda: [0])

    assert faults(declared(lambda ctx: ctx.history.append(1)), Mine()) == [
        "mine changes history in place; add 'history' to writes"
    ]


def test_errors_reach_the_yield_and_the_context_is_given_back():
    caught, ctx = [], OnlineRLContext()

    def watches(ctx):
        try:
            yield
        except ZeroDivisionError as error:
            caught.append(error)
            raise

    with pytest.raises(ZeroDivisionError):
        check_middleware(watches, ctx, then=lambda ctx: 1 / 0)
    assert (len(caught), type(ctx)) == (1, OnlineRLContext)


def test_misuse_raises_as_it_does_in_a_task():
    def twice(ctx):
        yield
        yield

    with pytest.raises(WiringError, match="twice yielded twice"):
        check_middleware(twice)
    with pytest.raises(WiringError, match="did you mean 'trajectories'"):
        check_middleware(declared(reads, reads="trajectory"))
    with pytest.raises(AttributeError, match="trajectory"):
        check_middleware(reads, trajectory=rollout())


def test_a_users_wrapper_around_a_combinator_is_checked_too():
    inner = chain(middleware()(lambda ctx: None))

    @functools.wraps(inner)
    def wrapper(ctx):
        ctx.env_step += 1
        inner(ctx)

    with pytest.raises(CheckError, match="env_step"):
        check_middleware(wrapper)
