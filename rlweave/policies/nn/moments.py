"""Running moments, and the observation normaliser that is built on them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlweave.framework.devices import to_device, widened, widest

_RESOLUTION = 1e-6  # of its mean. A feature whose spread is below this has only been rounded.


class Moments:
    """The mean and variance of every row so far.

    The sums are in float64 and about the first rows' mean, so a large offset costs no precision.
    Given tensors, it keeps them on that device, until `mean`, `variance` or its state is read.
    """

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        self.count = 0
        self._hold(np.zeros((3, *shape)))

    def _hold(self, sums: Any) -> None:
        self._sums: Any = sums
        self._origin, self._sum, self._squares = (sums[k, ...] for k in range(3))

    def _to_host(self) -> None:
        if isinstance(self._sums, Tensor):
            self._hold(self._sums.numpy(force=True).astype(np.float64))

    def _add_tensor(self, rows: Tensor) -> None:
        if not isinstance(self._sums, Tensor) or self._sums.device != rows.device:
            self._hold(to_device(torch.as_tensor(self._sums).to(widest(rows.device)), rows.device))
        offsets = widened(rows.detach())
        if not self.count and len(rows):
            self._origin.copy_(offsets.mean(0))
        self._sum += offsets.sub_(self._origin).sum(0)
        self._squares += offsets.square_().sum(0)
        self.count += len(rows)

    def add(self, rows: Any) -> None:
        if isinstance(rows, Tensor):
            self._add_tensor(rows)
            return
        self._to_host()
        if not self.count and len(rows):
            self._origin[...] = rows.mean(axis=0)
        # NumPy's inner loops follow the layout, and short ones are slow.
        offsets = np.subtract(rows, self._origin, order="F" if len(rows) > self._sum.size else "C")
        self._sum += np.add.reduce(offsets)
        self._squares += np.add.reduce(offsets * offsets)
        self.count += len(rows)

    def merge(self, other: "Moments") -> None:
        """Add the rows that `other` has seen."""
        self._to_host()
        other._to_host()
        if not self.count:
            self._origin[...] = other._origin
        shift = other._origin - self._origin
        self._squares += other._squares + shift * (2 * other._sum + other.count * shift)
        self._sum += other._sum + other.count * shift
        self.count += other.count

    def in_place(self) -> tuple[Any, Any]:
        """The mean and the variance, wherever the sums are."""
        offset, squares = self._sum / max(self.count, 1), self._squares / max(self.count, 1)
        return self._origin + offset, (squares - offset**2).clip(min=0)

    @property
    def mean(self) -> np.ndarray:
        self._to_host()
        return self.in_place()[0]

    @property
    def variance(self) -> np.ndarray:
        self._to_host()
        return self.in_place()[1]

    def state_dict(self) -> dict[str, Any]:
        self._to_host()
        return {"sums": np.stack([np.full_like(self._sum, self.count), *self._sums])}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._to_host()
        count, self._origin[...], self._sum[...], self._squares[...] = state["sums"]
        self.count = int(count.max())

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.count = state["count"]
        self._hold(state["_sums"])  # a copy of an array has lost its views


class Normalizer(nn.Module):
    """Standardises and clips. What it has seen takes effect only at `refresh`.

    A feature that has not varied gives 0, because no weight has learned what else it would mean.
    """

    mean: Tensor
    scale: Tensor
    is_frozen = False  # as on a worker, which is sent its statistics
    epsilon = 0.0  # added to the variance, for weights that were trained with that

    def __init__(self, shape: tuple[int, ...], clip: float = 10.0) -> None:
        super().__init__()
        self.moments, self.clip = Moments(shape), clip
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))

    def forward(self, x: Tensor) -> Tensor:
        x = x.float() if x.dtype is torch.bool else x
        return ((x - self.mean) * self.scale).clamp(-self.clip, self.clip)

    def count(self, rows: Any, moments: Moments | None = None) -> None:
        """Add raw rows to its own moments, or to these."""
        (moments or self.moments).add(rows)

    def refresh(self, current: Any) -> None:
        """Adopt the moments or, until there are any, those of the `current` rows."""
        moments = self.moments
        if self.is_frozen or (moments.count < 2 and current is None):
            return
        if moments.count < 2:
            self.count(current, moments := Moments(self.mean.shape))
        mean, variance = moments.in_place()
        has_varied = (variance > (_RESOLUTION * mean) ** 2) | (self.epsilon > 0)
        self.mean.copy_(torch.as_tensor(mean))
        scale = (variance + self.epsilon + ~has_varied * 1.0) ** -0.5 * has_varied
        self.scale.copy_(torch.as_tensor(scale))

    def get_extra_state(self) -> Tensor:
        return torch.from_numpy(self.moments.state_dict()["sums"])

    def set_extra_state(self, state: Tensor) -> None:
        self.moments.load_state_dict({"sums": state.numpy(force=True)})
