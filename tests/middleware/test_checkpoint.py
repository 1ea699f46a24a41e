import signal

import pytest
import torch

from rlweave import OnlineRLContext, Task, load_policy
from rlweave.framework import CheckpointError, ConfigError, NonFiniteError
from rlweave.middleware import checkpointer, collector, epochs, evaluator, trainer
from rlweave.testing import FakePolicy, run_middleware
from tests.middleware.helpers import scripted


def build(folder, *later, **options):
    """Each iteration takes three steps and makes one update, after the checkpointer has run."""
    policy = FakePolicy()
    return Task(OnlineRLContext()).use(
        collector(policy, scripted([1, 1]), steps=3),
        checkpointer(folder, **options),
        epochs(trainer(policy), batch_size=3),
        *later,
    )


def saved(folder, part="checkpoints"):
    return sorted(int(path.stem[-10:]) for path in (folder / part).glob("iteration-*.pt"))


def updates(path, **options):
    return load_policy(path, into=FakePolicy(), **options).updates


def at(iteration, action):
    return lambda ctx: action() if ctx.iteration == iteration else None


def test_alone_it_saves_the_context_at_the_end(tmp_path):
    run_middleware(checkpointer(tmp_path), env_step=12, iteration=4)
    ctx = Task(OnlineRLContext()).use(checkpointer(tmp_path)).resume(tmp_path).ctx
    assert (saved(tmp_path), ctx.iteration, ctx.env_step) == ([5], 5, 12)


@pytest.mark.parametrize(
    ("period", "expected"),
    [
        ({"env_steps": 7}, [3, 5, 7, 8]),
        ({"episodes": 6}, [4, 8]),
        ({"train_iters": 3}, [4, 7, 8]),
        ({"iterations": 3}, [3, 6, 8]),
        ({}, [8]),
    ],
)
def test_periodic_and_final_checkpoints(tmp_path, period, expected):
    build(tmp_path, keep=9, **period).run(max_iterations=8)
    assert saved(tmp_path) == expected


def test_keep_prunes_checkpoints_but_not_snapshots(tmp_path):
    build(tmp_path, iterations=1, keep=2, snapshots=True).run(max_iterations=4)
    assert (saved(tmp_path), saved(tmp_path, "policies")) == ([3, 4], [1, 2, 3, 4])
    assert updates(tmp_path / "policies" / "iteration-0000000002.pt") == 2
    assert updates(tmp_path) == 4


def test_a_checkpoint_holds_the_end_of_its_iteration(tmp_path):
    build(tmp_path, iterations=1).run(max_iterations=3)
    task = build(tmp_path, iterations=1).resume(tmp_path)
    assert (task.ctx.train_iter, task.objects["policy"].updates) == (3, 3)
    assert task.run(max_iterations=4).trajectories.obs.flatten().tolist() == [1, 0, 1]
    assert saved(tmp_path) == [3, 4]


def test_the_best_policy_is_the_one_that_was_evaluated(tmp_path):
    policy, env = FakePolicy(), scripted([1])

    def train(ctx):
        policy.updates += 10
        if ctx.iteration == 1:
            ctx.best_eval_value = 100  # nothing after this is the best

    steps = evaluator(policy, env, episodes=1), train, checkpointer(tmp_path)
    Task(OnlineRLContext()).use(*steps).run(max_iterations=4)
    assert (updates(tmp_path, best=True), updates(tmp_path)) == (10, 40)


def test_nothing_is_saved_after_an_exception(tmp_path):
    with pytest.raises(ZeroDivisionError):
        build(tmp_path, at(2, lambda: 1 / 0), iterations=1).run()
    assert (saved(tmp_path), updates(tmp_path)) == ([1, 2], 2)


def test_a_signal_saves_before_it_acts(tmp_path):
    with pytest.raises(SystemExit):
        build(tmp_path, at(2, lambda: signal.raise_signal(signal.SIGTERM))).run(max_iterations=9)
    assert (saved(tmp_path), updates(tmp_path)) == ([3], 3)


def test_a_diverged_policy_does_not_replace_a_good_one(tmp_path):
    model = torch.nn.Linear(1, 1)
    diverge = at(1, lambda: model.bias.data.fill_(torch.nan))
    with pytest.raises(NonFiniteError, match="bias is not finite"):
        build(tmp_path, diverge, iterations=1, policy=model).run(max_iterations=3)
    assert saved(tmp_path) == [1]
    assert load_policy(tmp_path, into=model).bias.isfinite()


def test_another_runs_folder_is_refused_unless_asked(tmp_path):
    build(tmp_path, snapshots=True).run(max_iterations=5)
    with pytest.raises(CheckpointError, match=r"holds another run.*overwrite=True"):
        build(tmp_path).run(max_iterations=1)
    assert (saved(tmp_path), updates(tmp_path)) == ([5], 5)
    task = build(tmp_path, overwrite=True)
    task.run(max_iterations=1)
    task.run(max_iterations=2)
    assert (saved(tmp_path), saved(tmp_path, "policies")) == ([1, 2], [])


def test_resuming_from_an_older_file_sets_later_ones_aside(tmp_path):
    build(tmp_path, iterations=2, keep=9).run(max_iterations=6)
    older = tmp_path / "checkpoints" / "iteration-0000000002.pt"
    build(tmp_path, iterations=2).resume(older).run(max_iterations=3)
    assert saved(tmp_path) == [2, 3]
    assert len(list(older.parent.glob("*.superseded"))) == 2


def test_one_script_starts_and_restarts(tmp_path):
    for total in (2, 5):
        task = build(tmp_path / "run").resume(tmp_path / "run", missing_ok=True)
        task.run(max_iterations=total)
    assert len(task.objects["policy"].batches) == 3


def test_bad_arguments(tmp_path):
    with pytest.raises(ConfigError, match="keep must be at least 1"):
        checkpointer(tmp_path, keep=0)
    with pytest.raises(ConfigError, match="exactly one"):
        checkpointer(tmp_path, env_steps=1, seconds=1)


def test_it_also_saves_when_a_test_holds(tmp_path):
    build(tmp_path, when=lambda ctx: ctx.env_step == 6, keep=9).run(max_iterations=4)
    assert saved(tmp_path) == [2, 4]
