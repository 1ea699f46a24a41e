"""Entries of a simulator's `info`, as tensors with a row for each environment."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlweave.envs.tensor.checks import TensorChecks
from rlweave.framework.devices import to_device

ENDED = "_ended"  # the key of figures that describe the episodes which a step has ended
_NUMBERS = int | float | np.ndarray | np.number | np.bool_


def entries(info: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every entry, under its dotted name."""
    for key, value in info.items():
        if isinstance(value, Mapping):
            yield from entries(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value


def column(
    found: Mapping[str, Any], key: str, ended: Tensor, checks: TensorChecks
) -> Tensor | None:
    """One of the `entries` in float32: where an episode has ended, its own. NaN if not given."""
    now, last = (_column(found, name, checks) for name in (key, f"final_info.{key}"))
    if last is None:
        return now
    return where_rows(ended, last, torch.full_like(last, torch.nan) if now is None else now)


def _column(found: Mapping[str, Any], key: str, checks: TensorChecks) -> Tensor | None:
    if (value := found.get(key)) is None:
        return None
    if not isinstance(value, Tensor) and np.asarray(value).dtype.kind not in "biuf":
        raise checks.wrong(f"info[{key!r}]", "holds no numbers; name only entries that do")
    tensor = to_device(value, checks.device).to(torch.float32, copy=True)
    tensor = checks.tensor(
        f"info[{key!r}]", tensor if tensor.dim() else tensor.expand(checks.rows), None
    )
    head, dot, name = key.rpartition(".")
    if (is_given := found.get(f"{head}{dot}_{name}")) is None:
        return tensor
    return where_rows(to_device(is_given, checks.device).bool(), tensor, torch.nan)


def where_rows(flags: Tensor, chosen: Tensor, other: Tensor | float) -> Tensor:
    return torch.where(flags.view(-1, *[1] * (chosen.dim() - 1)), chosen, other)


class OwnFigures:
    """Reads what a task reports in `extras["log"]`. As in rsl_rl, a tensor counts as its mean.

    Some tasks write there only at resets, and leave the figures in place until the next.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._last: dict[str, tuple[Any, ...]] = {}

    def read(self, info: Mapping[str, Any]) -> tuple[dict[str, Tensor | float], set[str]]:
        """The new figures, and the names of those that are means over the episodes that ended."""
        figures, of_episodes = dict[str, Tensor | float](), set()
        for source in (x for x in ("log", ENDED) if isinstance(info.get(x), Mapping)):
            for key, value in entries(log := info[source]):
                name, version = f"log/{key.lstrip('/')}", getattr(value, "_version", None)
                last, self._last[name] = self._last.get(name), (log, value, version)
                if (source == ENDED or key.startswith("Episode")) and type(value) is not int:
                    of_episodes.add(name)
                elif last and last[0] is log and last[1] is value and last[2] == version:
                    continue
                if isinstance(value, Tensor):
                    mean = value.float().mean() if value.dim() else value.float()
                    figures[name] = mean if mean.device == self._device else float(mean)
                elif isinstance(value, _NUMBERS) and np.size(value):
                    figures[name] = float(np.mean(value))
        return figures, of_episodes
