import pytest
import torch
from torch.testing import assert_close

from rlweave.policies.nn.perceptrons import ReducedLinear
from tests.policies.cases import KINDS, make_batch, make_policy


@pytest.mark.parametrize("name", KINDS)
def test_bfloat16_rounds_the_update_and_leaves_acting_in_float32(name):
    batch, wide = make_batch(name), {"hidden_sizes": (16, 16)}
    full, half = make_policy(name, **wide), make_policy(name, precision="bfloat16", **wide)
    key = "critic_grad_norm" if name in ("td3", "sac") else "grad_norm"
    norms = [policy.learn(batch, learning_rate=0.0)[key] for policy in (full, half)]
    assert norms[0] != norms[1]
    assert_close(*norms, rtol=0.02, atol=0)
    assert torch.equal(full.collect(batch.obs)[0], half.collect(batch.obs)[0])
    assert {weight.dtype for weight in half.parameters()} == {torch.float32}


def test_a_processor_without_the_format_rounds_where_one_with_it_does():
    """Whole numbers, so that sums are exact in any order, and too long for bfloat16's 8 bits."""
    generator = torch.Generator().manual_seed(0)
    x, weight, slope = torch.randint(-600, 600, (3, 16, 16), generator=generator).float()
    layer = ReducedLinear(16, 16)
    layer.weight.data, layer.is_reduced, results = weight, True, []
    for layer.cpu_has_format in (True, False):
        y = layer(x.requires_grad_())
        results.append([y, *torch.autograd.grad(y, [x, layer.weight, layer.bias], slope)])
    assert_close(*results, rtol=0, atol=0)
    assert not torch.equal(y, x @ weight.t() + layer.bias)
