from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rlweave import OfflineRLContext, chain
from rlweave.framework import ConfigError, NonFiniteError
from rlweave.middleware import trainer
from rlweave.testing import FakePolicy, run_middleware
from tests.middleware.helpers import batch

DATA = batch(reward=[1.0, -2.0])


def returning(output):
    return trainer(SimpleNamespace(learn=lambda batch: output))


def means(ctx):
    return {name: summary.mean for name, summary in ctx.metrics.summary().items()}


def test_trainer_learns_counts_and_logs_scalars():
    policy = FakePolicy()
    ctx = run_middleware(trainer(policy), train_data=DATA, train_kwargs={"learning_rate": 0.5})
    assert policy.batches[0] is DATA
    assert policy.learn_calls == [{"learning_rate": 0.5}]
    assert (ctx.train_iter, ctx.train_output.priority.tolist()) == (1, [1, 2])
    assert means(ctx) == {"train/loss": 1}


def test_without_data_it_assigns_none():
    ctx = run_middleware(trainer(FakePolicy()), train_output="stale")
    assert (ctx.train_output, ctx.train_iter) == (None, 0)


def test_several_learners():
    both = chain(trainer(FakePolicy(), name="vae", counts=False), trainer(FakePolicy()))
    ctx = run_middleware(both, OfflineRLContext(), train_data=DATA)
    assert (ctx.train_iter, means(ctx)) == (1, {"vae/loss": 1, "train/loss": 1})


def test_a_learner_is_anything_with_learn():
    output = {"a": 1, "b": np.float32(2), "c": torch.tensor(3), "note": "text"}
    ctx = run_middleware(chain(returning(None), returning(output)), train_data=DATA)
    assert (ctx.train_iter, means(ctx)) == (2, {"train/a": 1, "train/b": 2, "train/c": 3})


def test_a_diverged_loss_is_named():
    step = returning(batch(loss=np.nan))
    with pytest.raises(NonFiniteError, match=r"train/loss is nan in update 5 \(env_step 70\)"):
        run_middleware(step, train_data=DATA, train_iter=4, env_step=70)


def test_bad_learners():
    with pytest.raises(ConfigError, match=r"learn\(batch\), not str"):
        trainer("ppo")
    with pytest.raises(ConfigError, match="learn must return"):
        run_middleware(returning(torch.tensor(1.0)), train_data=DATA)


def test_a_trainer_with_its_own_schedules_ignores_the_shared_ones():
    seen = []
    learner = SimpleNamespace(learn=lambda batch, **keywords: seen.append(keywords))
    own = {"rate": lambda ctx: ctx.train_iter / 10, "weight": 3}
    steps = chain(*(trainer(learner, schedules=given) for given in (None, {}, own)))
    run_middleware(steps, train_data=DATA, train_kwargs={"rate": 1})
    assert seen == [{"rate": 1}, {}, {"rate": 0.2, "weight": 3}]
