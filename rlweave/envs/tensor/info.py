"""Entries of a simulator's `info`, as tensors with a row for each environment."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlweave.envs.tensor.checks import Forms
from rlweave.framework.devices import to_device


def entries(info: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every entry, under its dotted name."""
    for key, value in info.items():
        if isinstance(value, Mapping):
            yield from entries(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value


def column(found: Mapping[str, Any], key: str, ended: Tensor, forms: Forms) -> Tensor | None:
    """One of the `entries` in float32: where an episode has ended, its own. NaN if not given."""
    now, last = (_column(found, name, forms) for name in (key, f"final_info.{key}"))
    if last is None:
        return now
    return where_rows(ended, last, torch.full_like(last, torch.nan) if now is None else now)


def _column(found: Mapping[str, Any], key: str, forms: Forms) -> Tensor | None:
    if (value := found.get(key)) is None:
        return None
    if not isinstance(value, Tensor) and np.asarray(value).dtype.kind not in "biuf":
        raise forms.wrong(f"info[{key!r}]", "holds no numbers; name only entries that do")
    tensor = to_device(value, forms.device).to(torch.float32, copy=True)
    tensor = forms.tensor(
        f"info[{key!r}]", tensor if tensor.dim() else tensor.expand(forms.rows), None
    )
    head, dot, name = key.rpartition(".")
    if (is_given := found.get(f"{head}{dot}_{name}")) is None:
        return tensor
    return where_rows(to_device(is_given, forms.device).bool(), tensor, torch.nan)


def where_rows(flags: Tensor, chosen: Tensor, other: Tensor | float) -> Tensor:
    return torch.where(flags.view(-1, *[1] * (chosen.dim() - 1)), chosen, other)


def own_figures(info: Mapping[str, Any], device: torch.device) -> dict[str, Tensor | float]:
    """What the task reports in `extras["log"]`. As in rsl_rl, a tensor counts as its mean."""
    log, figures = info.get("log"), dict[str, Tensor | float]()
    for key, value in entries(log) if isinstance(log, Mapping) else ():
        name = f"log/{key.lstrip('/')}"
        if isinstance(value, Tensor):
            mean = value.float().mean() if value.dim() else value.float()
            figures[name] = mean if mean.device == device else float(mean)
        elif isinstance(value, int | float | np.ndarray | np.number | np.bool_) and np.size(value):
            figures[name] = float(np.mean(value))
    return figures
