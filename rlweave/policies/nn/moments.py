"""Running moments, and the observation normaliser that is built on them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


class Moments:
    """The mean and variance of every row so far.

    The sums are in float64 and about the first rows' mean, so a large offset costs no precision.
    """

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        self.count = 0
        self._origin, self._sum, self._squares = (np.zeros(shape) for _ in range(3))

    def add(self, rows: np.ndarray) -> None:
        if not self.count and len(rows):
            self._origin[...] = rows.mean(axis=0)
        # NumPy's inner loops follow the layout, and short ones are slow.
        offsets = np.subtract(rows, self._origin, order="F" if len(rows) > self._sum.size else "C")
        self._sum += np.add.reduce(offsets)
        self._squares += np.add.reduce(offsets * offsets)
        self.count += len(rows)

    def merge(self, other: "Moments") -> None:
        """Add the rows that `other` has seen."""
        if not self.count:
            self._origin[...] = other._origin
        shift = other._origin - self._origin
        self._squares += other._squares + shift * (2 * other._sum + other.count * shift)
        self._sum += other._sum + other.count * shift
        self.count += other.count

    @property
    def mean(self) -> np.ndarray:
        return self._origin + self._sum / max(self.count, 1)

    @property
    def variance(self) -> np.ndarray:
        count = max(self.count, 1)
        return np.maximum(self._squares / count - (self._sum / count) ** 2, 0)

    def state_dict(self) -> dict[str, Any]:
        count = np.full_like(self._sum, self.count)
        return {"sums": np.stack([count, self._origin, self._sum, self._squares])}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        count, self._origin[...], self._sum[...], self._squares[...] = state["sums"]
        self.count = int(count.max())


class Normalizer(nn.Module):
    """Standardises and clips. What `moments` has seen takes effect only at `refresh`."""

    mean: Tensor
    scale: Tensor
    is_frozen = False  # as on a worker, which is sent its statistics

    def __init__(self, shape: tuple[int, ...], clip: float = 10.0) -> None:
        super().__init__()
        self.moments, self.clip = Moments(shape), clip
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) * self.scale).clamp(-self.clip, self.clip)

    def refresh(self, current: Any) -> None:
        """Adopt the moments. Until there are any, at least centre on the `current` rows."""
        if self.is_frozen:
            return
        if self.moments.count < 2:
            if current is not None:
                self.mean.copy_(torch.as_tensor(current.mean(axis=0)))
            return
        self.mean.copy_(torch.as_tensor(self.moments.mean))
        self.scale.copy_(torch.as_tensor((self.moments.variance + 1e-8) ** -0.5))

    def get_extra_state(self) -> Tensor:
        return torch.from_numpy(self.moments.state_dict()["sums"])

    def set_extra_state(self, state: Tensor) -> None:
        self.moments.load_state_dict({"sums": state.numpy(force=True)})
