import pytest
import torch
from torch.testing import assert_close

from rlweave.framework import RlweaveWarning
from tests.policies.cases import KINDS, differing, make_batch, make_policy


@pytest.mark.parametrize("name", KINDS)
def test_bfloat16_rounds_the_update_and_leaves_acting_in_float32(name, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    batch, wide = make_batch(name), {"hidden_sizes": (16, 16)}
    full, half = make_policy(name, **wide), make_policy(name, precision="bfloat16", **wide)
    key = "critic_grad_norm" if name in ("td3", "sac") else "grad_norm"
    norms = [policy.learn(batch, learning_rate=0.0)[key] for policy in (full, half)]
    assert norms[0] != norms[1]
    assert_close(*norms, rtol=0.02, atol=0)
    assert torch.equal(full.collect(batch.obs)[0], half.collect(batch.obs)[0])
    assert {weight.dtype for weight in half.parameters()} == {torch.float32}


def test_a_processor_without_the_format_says_so_and_uses_float32(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
    batch, full = make_batch("sac"), make_policy("sac", hidden_sizes=(16, 16))
    with pytest.warns(RlweaveWarning, match="no bfloat16"):
        half = make_policy("sac", hidden_sizes=(16, 16), precision="bfloat16")
    for policy in (full, half):
        policy.learn(batch)
    assert not differing(full.state_dict(), half.state_dict())


def test_bfloat16_reaches_the_default_cnn(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    task, bare = "rlweave/Catch-v0", {"hidden_sizes": ()}
    batch = make_batch("ppo", task, **bare)
    full, half = (make_policy("ppo", task, precision=x, **bare) for x in ("float32", "bfloat16"))
    norms = [policy.learn(batch, learning_rate=0.0).grad_norm for policy in (full, half)]
    assert norms[0] != norms[1]
    # Three convolutions and a linear layer each round to 8 bits, in both directions.
    assert_close(*norms, rtol=0.05, atol=0)
    assert torch.equal(full.collect(batch.obs)[1].log_prob, half.collect(batch.obs)[1].log_prob)
