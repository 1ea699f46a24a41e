import numpy as np
import pytest

from rlweave.policies.nn.moments import Moments


@pytest.mark.parametrize("shape", [(), (4,), (3, 2), (50,)])
def test_short_and_long_batches_give_the_moments_of_all_rows(shape):
    rng, moments = np.random.default_rng(0), Moments(shape)
    parts = [(1e4 + rng.normal(size=(n, *shape))).astype(np.float32) for n in (0, 1, 5, 256)]
    for part in parts:
        moments.add(part)
    rows = np.concatenate(parts, dtype=np.float64)
    np.testing.assert_allclose(moments.mean, rows.mean(0), rtol=1e-12)
    np.testing.assert_allclose(moments.variance, rows.var(0), rtol=1e-9)
