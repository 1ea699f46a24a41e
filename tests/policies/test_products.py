import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close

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


@pytest.fixture(params=[(8, 1), (16, 1), (16, 3)], ids=str)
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


def use_form(form, monkeypatch):
    needs = {"paired": "avx512_bf16", "scaled": "avx512_vnni"}.get(form, "avx2")
    if not torch.cpu.get_capabilities().get(needs):
        pytest.skip(f"needs {needs}")
    monkeypatch.setattr(products, "_format", lambda dtype: form)


def bfloat16_product(a, b):
    out = torch.empty(len(a), b.shape[1], dtype=torch.bfloat16)
    bound_product(None, a.bfloat16(), b.bfloat16(), out)()
    return out


def bfloat16_products_of_any_shape_and_layout(monkeypatch, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    monkeypatch.setattr(products, "_threads", lambda *sides: 3)
    rng = np.random.default_rng(0)
    for _ in range(400):
        rows, depth, columns = rng.choice(SIDES, 3).tolist()
        a = whole_numbers(rng, rows, depth + 1, rng.choice([0.5, 1.0]), torch.bfloat16)
        b = whole_numbers(rng, depth + 1, columns, dtype=torch.bfloat16)
        a[:, 0] = b[0] = torch.nan  # beside the operands, which then begin between two pairs
        a, b = (x if rng.random() < 0.5 else x.clone() for x in (a[:, 1:], b[1:]))
        memory = torch.full((rows + 2, columns), 0.5, dtype=torch.bfloat16)
        product = bound_product(None, a, b, memory[1:-1])
        torch.set_num_threads(3 if rng.random() < 0.2 else 1)
        product()
        torch.set_num_threads(1)
        assert (memory[[0, -1]] == 0.5).all()
        yield a.double(), b.double(), memory[1:-1]


@pytest.mark.parametrize("form", ["widened", "paired", "scaled"])
def test_a_bfloat16_product_of_like_numbers_is_the_exact_one_rounded_once(
    form, monkeypatch, request
):
    use_form(form, monkeypatch)
    for a, b, out in bfloat16_products_of_any_shape_and_layout(monkeypatch, request):
        assert torch.equal(out, (a @ b).bfloat16()), (a.shape, b.shape)


def test_rounded_terms_give_the_exact_product_to_within_their_rounding(monkeypatch, request):
    """A stretch's 128 terms each move by up to 2⁻¹⁶ of its lengths' product, mostly not one way."""
    use_form("rounded", monkeypatch)
    for a, b, out in bfloat16_products_of_any_shape_and_layout(monkeypatch, request):
        exact, slack = a @ b, a.norm(dim=1).outer(b.norm(dim=0)) * 2**-11
        least, most = (exact - slack).bfloat16(), (exact + slack).bfloat16()
        assert ((least <= out) & (out <= most)).all(), (a.shape, b.shape)


@pytest.mark.usefixtures("each_processor")
def test_widened_bfloat16_rounds_ties_to_even_and_keeps_nan_and_infinity(monkeypatch):
    monkeypatch.setattr(products, "_format", lambda dtype: "widened")
    a, b = torch.zeros(2, 70, 70, dtype=torch.bfloat16)
    a[:, 0], a[:, 69], b[0], b[69] = 256, torch.arange(70), 1, 1
    a[-3:, 69] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    bound_product(None, a, b, out := torch.empty_like(a))()
    assert out[:5, 0].tolist() == [256, 256, 258, 260, 260]
    assert out[-3].isnan().all() and out[-2:, 0].tolist() == [torch.inf, -torch.inf]
    assert (out[:-3] == out[:-3, :1]).all()


@pytest.mark.parametrize("depth", [64, 256, 700])
@pytest.mark.parametrize("tails", [1, 3])
@pytest.mark.parametrize(("form", "growth"), [("scaled", 1.03), ("rounded", 1.2)])
def test_integer_sums_add_little_to_bfloat16s_rounding_at_any_scale(
    form, growth, depth, tails, monkeypatch
):
    use_form(form, monkeypatch)
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randn(2, 100, depth, generator=generator) ** tails
    scales = 2.0 ** torch.arange(-50, 50).unsqueeze(1)
    a, b = (a.relu() * scales).bfloat16(), (b * scales.flip(0)).bfloat16().t()
    exact, size = a.double() @ b.double(), scales.double() * scales.flip(0).t()
    error, rounding = ((x - exact) / size for x in (bfloat16_product(a, b), exact.bfloat16()))
    assert error.norm() < growth * rounding.norm()


def test_small_terms_beside_large_numbers_lean_less_than_bfloat16_rounds(monkeypatch):
    """Each is about five units, so rounding them all down would lose a tenth."""
    use_form("rounded", monkeypatch)
    a, b = torch.rand(2, 256, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
    a[:, :2], b[:, :2] = torch.tensor([40, 0]), torch.tensor([0, 40])
    for sign in (1, -1):
        exact = a.double() @ b.double().t() * sign
        assert (bfloat16_product(a * sign, b.t()) / exact).mean() == pytest.approx(1, abs=2**-8)


def test_rounded_terms_do_not_overflow_where_their_sum_is_largest(monkeypatch):
    use_form("rounded", monkeypatch)
    signs = torch.tensor([[1.0], [-1.0]])
    for count in range(1, 257):
        a = signs * (torch.arange(256) < count)
        assert torch.equal(bfloat16_product(a, a.t()).float(), signs * signs.t() * count)


def test_integer_sums_do_not_overflow_where_they_are_largest(monkeypatch):
    """For rows that are parallel to the columns, with every length that bfloat16 can give them."""
    use_form("scaled", monkeypatch)
    values = torch.arange(128.0, 257).unsqueeze(1)
    for count in (1, 2, 255, 256):
        a = torch.cat([values, -values]) * (torch.arange(256) < count)
        assert torch.equal(bfloat16_product(a, a.t()), (a.double() @ a.double().t()).bfloat16())


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf, 1e20])
@pytest.mark.parametrize("place", [0, 299])
@pytest.mark.parametrize("form", ["scaled", "rounded"])
def test_what_integers_cannot_hold_makes_its_own_row_or_column_nan(form, bad, place, monkeypatch):
    use_form(form, monkeypatch)
    a, b, expected = torch.ones(20, 300), torch.ones(300, 70), torch.full((20, 70), 300.0)
    a[3, place] = b[place, 66] = bad
    a[5] = expected[5] = 0
    expected[3] = expected[:, 66] = torch.nan
    assert_close(bfloat16_product(a, b).float(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("vectors", "has", "form"),
    [
        ("AVX2", [], "rounded"),
        ("AVX512", [], "widened"),
        ("AVX512", ["avx512_vnni"], "scaled"),
        ("AVX512", ["avx512_vnni", "avx512_bf16"], "paired"),
        ("AVX512", ["avx512_vnni", "avx512_bf16", "amx_bf16"], None),
    ],
)
def test_each_processor_gets_its_quickest_form_and_float32_stays_float32(
    vectors, has, form, monkeypatch
):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: vectors)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(has, True))
    assert [*map(products._format, (torch.bfloat16, torch.float32))] == [form, "float32"]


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
