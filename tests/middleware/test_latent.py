import numpy as np
import pytest
import torch

from rlweave import OnlineRLContext, Task
from rlweave.framework import WiringError, as_batch
from rlweave.middleware.methods.latent import latent_bounds_fitter, latent_relabeler
from rlweave.testing import check_middleware
from tests.policies.test_latent import FORCE, known, transitions


def test_the_relabeler_hands_on_latent_actions_and_leaves_its_input_alone():
    stored = transitions([0.2, 0.5], [2, 2], [[0.7, 0.0], [0.8, 0.0]])
    batch = as_batch({**stored, "reward": torch.tensor([1.0, 2.0])})
    ctx = check_middleware(latent_relabeler(known()), train_data=batch)
    np.testing.assert_allclose(ctx.train_data.action, [[0.7, 0.0], [0.8, 0.75]])
    assert ctx.train_data.reward.tolist() == [1, 2]
    assert batch.action["0"].tolist() == [2, 2]
    shares = {name: summary.mean for name, summary in ctx.metrics.summary().items()}
    assert shares == {"latent/stale_parameters": 0.5, "latent/stale_choices": 0}


def test_the_bounds_fitter_sets_and_logs_the_bounds():
    policy, batch = known(FORCE), as_batch(transitions(np.linspace(-0.5, 0.5, 51)))
    ctx = check_middleware(latent_bounds_fitter(policy), train_data=batch)
    assert (policy.low, policy.high) == pytest.approx((-4.8, 4.8))
    assert ctx.metrics.summary()["latent/bounds_width"].mean == pytest.approx(9.6)


@pytest.mark.parametrize("factory", [latent_relabeler, latent_bounds_fitter])
def test_they_wait_for_data_and_need_a_fetcher(factory):
    ctx = check_middleware(factory(known()), train_data=None)
    assert (ctx.train_data, ctx.metrics.summary()) == (None, {})
    with pytest.raises(WiringError, match="add data_fetcher"):
        Task(OnlineRLContext()).use(factory(known())).check()
