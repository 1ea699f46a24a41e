import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch

from rlweave.policies.accel import products
from rlweave.policies.accel.products import bound_product

pytestmark = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="for x86 only"
)
SIDES = [1, 2, 3, 4, 7, 8, 9, 17, 32, 33, 64, 65, 100, 128, 130, 256, 300]


def whole_numbers(rng, rows, columns, density=1.0, dtype=torch.float32):
    """Small ones, whose sums are exact in any order. They lie by rows, by columns or spread out."""
    numbers = rng.integers(1, 9, (rows, columns)) * rng.choice([-1, 1], (rows, columns))
    x = torch.tensor(numbers * (rng.random((rows, columns)) < density), dtype=dtype)
    return [x, x.t().contiguous().t(), torch.stack([x, x + 1], 2)[..., 0]][rng.integers(3)]


@pytest.fixture(params=[(8, 1), pytest.param((16, 1), marks=pytest.mark.slow), (16, 3)], ids=str)
def each_processor(request, monkeypatch):
    lanes, sparse_rows = request.param
    monkeypatch.setattr(products, "_LANES", {"AVX2": lanes, "AVX512": lanes})
    monkeypatch.setattr(products, "_sparse_rows", lambda lanes: sparse_rows)


@pytest.mark.usefixtures("each_processor")
def test_any_shape_and_layout_gives_the_exact_product_and_nothing_else(monkeypatch, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    monkeypatch.setattr(products, "_threads", lambda *sides: 3)
    rng = np.random.default_rng(0)
    for _ in range(600):
        rows, depth, columns = rng.choice(SIDES, 3).tolist()
        a = whole_numbers(rng, rows, depth, rng.choice([0.0, 0.1, 0.5, 1.0]))
        b = whole_numbers(rng, depth, columns)
        bias = torch.arange(float(columns)) if rng.random() < 0.5 else None
        memory = torch.full((rows + 2, columns), 0.5)
        product = bound_product(bias, a, b, memory[1:-1])
        torch.set_num_threads(3 if rng.random() < 0.2 else 1)
        product()
        torch.set_num_threads(1)
        expected = a.long() @ b.long() + (0 if bias is None else bias.long())
        assert torch.equal(memory[1:-1], expected.float()), (rows, depth, columns)
        assert (memory[[0, -1]] == 0.5).all()


@pytest.mark.usefixtures("each_processor")
def test_skipping_zeros_changes_no_bit_and_hides_no_nan():
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randn(shape, generator=generator) for shape in [(128, 192), (192, 64)])
    a, out, few = a.relu(), torch.empty(128, 64), torch.empty(12, 64)
    a[100, 70] = torch.nan
    bound_product(None, a, b, out)()
    bound_product(None, a[:12], b, few)()  # too few rows to look for zeros
    assert torch.equal(out[:12], few)
    assert out.isnan().all(1).nonzero().tolist() == [[100]]


def test_other_products_are_left_to_torch():
    x, large = torch.ones(4, 4), torch.empty(512, 512)
    assert bound_product(None, x.double(), x.double(), x.double()) is None
    assert bound_product(x, x, x, x.clone()) is None
    assert bound_product(*[part.bfloat16() for part in (x[0], x, x, x)]) is None
    assert bound_product(None, x, x, x.clone().t()) is None
    assert bound_product(None, x[:, :0], x[:0], x.clone()) is None
    assert bound_product(None, large, large, large) is None


def test_a_product_starts_no_threads_once_torch_has_only_one():
    """Or it would hang in a forked child. A new process has no threads from earlier tests."""
    script = """
import os, torch
from rlweave.policies.accel.products import bound_product
torch.set_num_threads(1)
x = torch.ones(256, 256); out = x.clone()
torch.get_num_threads = lambda: 2
product, before = bound_product(None, x, x, out), len(os.listdir("/proc/self/task"))
product()
print(product.args[0][-1], len(os.listdir("/proc/self/task")) - before, out.unique().item())
"""
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"2", b"0", b"256.0"]


@pytest.mark.usefixtures("each_processor")
@pytest.mark.parametrize("odd", [torch.inf, -torch.inf, torch.nan])
def test_row_68_a_zero_times_what_is_not_finite_is_a_nan_as_in_torch(odd):
    a, b, out = torch.eye(70, 130), torch.ones(130, 140), torch.empty(70, 140)
    b[129, 139] = b[3, 0] = odd
    bound_product(None, a, b, out)()
    assert torch.allclose(out, a @ b, equal_nan=True) and out[:, 139].isnan().all()
