"""torch's many spellings and layers, in terms of the few operations that a recording has."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# The names of each operation's arguments, and the defaults of its last ones.
SIGNATURES: dict[str, tuple[tuple[str, ...], dict[str, Any]]] = {
    "clamp": (("input", "min", "max"), {"min": -math.inf, "max": math.inf}),
    "linear": (("input", "weight", "bias"), {"bias": None}),
    "cat": (("tensors", "dim"), {"dim": 0}),
    "relu": (("input", "inplace"), {"inplace": False}),
    **dict.fromkeys(("sum", "mean", "argmax"), (("input", "dim", "keepdim"), {"keepdim": False})),
}


def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    axes = tuple(range(x.dim() - len(shape), x.dim()))
    centred = x - x.mean(axes, True)
    return _affine(centred / ((centred * centred).mean(axes, True) + eps).sqrt(), weight, bias)


def _batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if training or x.dim() != 2:
        return NotImplemented
    return _affine((x - mean) / (variance + eps).sqrt(), weight, bias)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return x * ((x * math.sqrt(0.5)).erf() + 1.0) * 0.5
    return x * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).tanh() + 1.0) * 0.5


def _softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return torch.where(x * float(beta) > float(threshold), x, (x * beta).exp().log1p() / beta)


# Each takes what torch's function of that name takes. None works in place.
COMPOSITES: dict[str, Callable[..., Any]] = {
    "layer_norm": _layer_norm,
    "batch_norm": _batch_norm,
    "gelu": _gelu,
    "softplus": _softplus,
    "silu": lambda x, inplace=False: x * x.sigmoid(),
    "mish": lambda x, inplace=False: x * _softplus(x).tanh(),
    "elu": lambda x, alpha=1.0, inplace=False: torch.where(x > 0.0, x, x.expm1() * alpha),
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: torch.where(
        x > 0.0, x, x * negative_slope
    ),
    "dropout": lambda x, p=0.5, training=True, inplace=False: NotImplemented if training else x,
    "contiguous": lambda x: x,
    "square": lambda x: x * x,
    "pow": lambda x, power: x * x if type(power) is int and power == 2 else NotImplemented,
    "__rsub__": lambda x, other: -x + other,
    "softmax": lambda x, dim, **_: x.log_softmax(dim).exp(),
    "chunk": lambda x, chunks, dim=0: _pieces(x, -(-x.shape[dim] // chunks), dim),
}


def _pieces(x: Tensor, size: int, dim: int) -> tuple[Tensor, ...]:
    before = (slice(None),) * (dim % x.dim())
    return tuple(x[(*before, slice(k, k + size))] for k in range(0, x.shape[dim], size))
