"""Quicker forms of torch operations, for code that is compiled for the CPU."""

from typing import Any

import torch
from torch import Tensor

# MKL takes up to six times as long over a product with fewer columns than this, and many rows,
# as over its transpose.
THIN = 32
# tanh x ≈ x·P(x²) / Q(x²), a minimax fit on [0, 9]. Past 9, tanh is 1 in float32.
TANH_P = (1.34196405e-08, 2.06611329e-05, 0.00349898824, 0.133839737, 1.0)
TANH_Q = (7.80465551e-07, 0.000329102553, 0.0258901766, 0.467172952, 1.0)


def rational_tanh(x: Tensor) -> Any:
    """Within 4e-7 of tanh, and twice as quick as by way of exp."""
    if x.dtype != torch.float32:
        return NotImplemented
    square = (x * x).clamp_max(81.0)
    return (x * _polynomial(TANH_P, square) / _polynomial(TANH_Q, square)).clamp(-1.0, 1.0)


def _polynomial(coefficients: tuple[float, ...], x: Tensor) -> Tensor:
    total = x * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * x + coefficient
    return total


def thin_product(bias: Tensor | None, a: Tensor, b: Tensor, **scales: float) -> Any:
    """A product with few columns as its transpose, whose rows are long enough for vectors.

    An outer product has no sums, so it becomes a part of the kernels around it.
    """
    if not scales and a.shape[1] == 1 and a.dtype == torch.float32:
        product = a * b
    elif not scales and 1 < b.shape[1] < THIN <= a.shape[0]:
        product = b.t().mm(a.t()).t()
    else:
        return NotImplemented
    return product if bias is None else product + bias
