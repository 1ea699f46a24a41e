"""From a tree of raw observations to a vector of features."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlweave.envs.spaces import Codec, Leaf
from rlweave.framework.errors import ConfigError
from rlweave.framework.tree import Path, Tree, leaf_at, map_leaves, unflatten
from rlweave.policies.nn.history import History
from rlweave.policies.nn.moments import Moments, Normalizer
from rlweave.policies.nn.networks import cnn
from rlweave.policies.nn.readings import Reading, choose_readings, leaf_name

_MOST_ONE_HOT_VALUES = 1_000_000
_PICTURES_AT_ONCE = 64  # bounds the memory of their copy in float64


class _OneHot(nn.Module):
    element: Tensor
    value: Tensor

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        starts, sizes = leaf.choices()
        if sizes.sum() > _MOST_ONE_HOT_VALUES:
            raise ConfigError(
                f"{leaf.name} has {sizes.sum():,} values, and at most {_MOST_ONE_HOT_VALUES:,} "
                "can be one-hot; declare it as a Box or as a smaller MultiDiscrete"
            )
        values = np.concatenate([np.arange(a, a + n) for a, n in zip(starts, sizes, strict=True)])
        elements = np.repeat(np.arange(leaf.size), sizes)
        self.register_buffer("element", torch.from_numpy(elements), persistent=False)
        self.register_buffer("value", torch.from_numpy(values), persistent=False)
        self.size = leaf.size

    def forward(self, x: Tensor) -> Tensor:
        x = x.reshape(-1, self.size)
        return (x if self.size == 1 else x.index_select(1, self.element)).eq(self.value).float()


class _Planes(nn.Module):
    """Gives a picture or a grid as [batch, channels, height, width]. A stack joins the channels."""

    def lay_out(self, leaf: Leaf, reading: Reading) -> None:
        self.channels_last = reading.channels_last
        a, b, c = (1, *leaf.shape)[-3:]
        self.size = (a, b) if self.channels_last else (b, c)
        self.channels = leaf.size // math.prod(self.size)
        self.is_large = leaf.is_image or min(self.size) >= 8

    def planes(self, x: Any) -> Any:
        """Of an array or a tensor."""
        x = x.swapaxes(-1, -2).swapaxes(-2, -3) if self.channels_last else x
        return x.reshape(-1, self.channels, *self.size)


def _signed_log(x: Tensor) -> Tensor:
    return x.sign() * x.abs().log1p()


class _BoundedPlanes(_Planes):
    """Scaled by the bounds of the space."""

    def __init__(self, leaf: Leaf, reading: Reading) -> None:
        super().__init__()
        self.lay_out(leaf, reading)
        top = reading.top(leaf)
        # Declared bounds are often far too wide, so a grid's small codes must stay well apart.
        self.is_logarithmic = reading.kind != "picture" and top > 1
        span = math.log1p(top) if self.is_logarithmic else top
        self.scale = 1 / span if 1 < top < math.inf else 1.0

    def forward(self, x: Tensor) -> Tensor:
        x = self.planes(x).float()
        return (_signed_log(x) if self.is_logarithmic else x) * self.scale


class _StandardPlanes(_Planes, Normalizer):
    """Each channel is standardised as a whole. A clip would merge rare codes, so it takes a log."""

    def __init__(self, leaf: Leaf, reading: Reading) -> None:
        self.lay_out(leaf, reading)
        super().__init__((self.channels,))

    def forward(self, x: Tensor) -> Tensor:
        centred = self.planes(x).float() - self.mean[:, None, None]
        return _signed_log(centred * self.scale[:, None, None])

    def count(self, rows: Any, moments: Moments | None = None) -> None:
        for first in range(0, len(rows), _PICTURES_AT_ONCE):
            planes = self.planes(rows[first : first + _PICTURES_AT_ONCE])
            super().count(planes.swapaxes(0, 1).reshape(self.channels, -1).T, moments)


class Preprocessor(nn.Module):
    """Gives each leaf as float32: one-hot, in planes, or as it is. It has no parameters."""

    def __init__(self, codec: Codec, normalize: bool, read_as: Mapping[str, str]) -> None:
        super().__init__()
        self.leaves, self._normalize, self._asked = codec.leaves, normalize, set(read_as)
        self.paths = [leaf.path for leaf in codec.leaves]
        self.sources = {leaf.path: _sources(leaf, codec.leaves) for leaf in codec.leaves}
        self.readings = choose_readings(codec.leaves, read_as)
        self.steps = nn.ModuleList(self._step_for(k, normalize) for k in range(len(self.leaves)))
        self.last_reward: Normalizer | None = None
        self._normalizers: list[tuple[Path, Normalizer]] = []
        self.take_stock()

    def _step_for(self, k: int, normalize: bool) -> nn.Module:
        leaf, reading = self.leaves[k], self.readings[k]
        if reading.kind != "values":
            return (_StandardPlanes if normalize else _BoundedPlanes)(leaf, reading)
        if leaf.is_box:
            return Normalizer(leaf.shape) if normalize else _Float()
        return _Float() if type(leaf.space).__name__ == "MultiBinary" else _OneHot(leaf)

    def take_stock(self) -> None:
        pairs = zip(self.paths, self.steps, strict=True)
        self._normalizers[:] = [(p, step) for p, step in pairs if isinstance(step, Normalizer)]

    def adoptable(self, wanted: Sequence[Reading]) -> list[Reading]:
        """The `wanted` readings, except where `read_as` says otherwise."""
        triples = zip(self.leaves, self.readings, wanted, strict=True)
        return [own if leaf_name(leaf) in self._asked else other for leaf, own, other in triples]

    def adopt(
        self, wanted: Sequence[Reading], normalized: Sequence[bool], device: torch.device
    ) -> None:
        """Read the leaves as stored weights expect, and normalise none that they did not."""
        for k, reading in enumerate(self.adoptable(wanted)):
            normalize = normalized[k] and self._normalize and self.leaves[k].is_box
            if (reading, normalize) != (self.readings[k], isinstance(self.steps[k], Normalizer)):
                self.readings[k] = reading
                self.steps[k] = self._step_for(k, normalize).to(device).eval()
        self.take_stock()

    def restore(self, steps: Sequence[nn.Module], readings: Sequence[Reading]) -> None:
        """Undo an `adopt`."""
        self.steps, self.readings = nn.ModuleList(steps).eval(), list(readings)
        self.take_stock()

    def forward(self, obs: Tree) -> Tree:
        """Keys of a Dict may be absent, as the critic's are in acting."""
        if isinstance(obs, History):
            return History(
                self(obs.obs), self.prepared_last(obs.last), obs.state, obs.times, obs.found
            )
        return unflatten(
            [
                (path, self.steps[k](leaf_at(obs, path)))
                for k, path in enumerate(self.paths)
                if not path or path[0] in obs
            ]
        )

    def prepared_last(self, last: Tensor | None) -> Tensor | None:
        """The last action and reward for a memory. The reward, if it is there, comes last."""
        if last is None or self.last_reward is None:
            return last
        return torch.cat([last[:, :-1], self.last_reward(last[:, -1:])], 1)

    def all_normalizers(self) -> list[Normalizer]:
        """Those of the observations, and that of the last reward."""
        own = [] if self.last_reward is None else [self.last_reward]
        return [*(each for _, each in self._normalizers), *own]

    def dummy(self) -> Tree:
        """Two prepared observations, to measure a network's output with."""
        zeros = [torch.from_numpy(np.zeros((2, *x.shape), x.dtype)) for x in self.leaves]
        device = next((x.device for x in self.buffers()), "cpu")
        prepared = self(unflatten(zip(self.paths, [x.to(device) for x in zeros], strict=True)))
        return map_leaves(Tensor.cpu, prepared)

    def normalizers(self) -> list[tuple[Path, Normalizer]]:
        """Always the same list, which `adopt` keeps up to date."""
        return self._normalizers


def _sources(leaf: Leaf, leaves: Sequence[Leaf]) -> list[Path]:
    """The leaves whose values this one may hold. In hindsight, an achieved goal is desired."""
    twin = ("achieved_goal", *leaf.path[1:]) if leaf.path[:1] == ("desired_goal",) else None
    return [x.path for x in leaves if x is leaf or (x.path, x.shape) == (twin, leaf.shape)]


class _Float(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.float()


class Pick(nn.Module):
    """Passes on only these keys of a Dict observation."""

    def __init__(self, keys: Sequence[str]) -> None:
        super().__init__()
        self.keys = tuple(keys)

    def forward(self, prepared: Tree) -> Tree:
        return {key: prepared[key] for key in self.keys}


class Encoder(nn.Module):
    """The default encoder: a CNN for each picture or large grid, then all leaves side by side."""

    def __init__(
        self, preprocessor: Preprocessor, keys: Sequence[str] = (), *, reduced: bool = False
    ) -> None:
        super().__init__()
        seen = [k for k, path in enumerate(preprocessor.paths) if not keys or path[0] in keys]
        self.paths = [preprocessor.paths[k] for k in seen]
        self.cnns = nn.ModuleDict(
            {
                str(k): cnn(step.channels, step.size, reduced=reduced)
                for k, step in enumerate(preprocessor.steps[place] for place in seen)
                if isinstance(step, _Planes) and step.is_large
            }
        )
        self.is_plain = self.paths == [()]
        self.images = [int(key) for key in self.cnns]

    def forward(self, prepared: Tree) -> Tensor:
        if self.is_plain and prepared.dim() == 2:
            return prepared
        parts = []
        for k, path in enumerate(self.paths):
            x = leaf_at(prepared, path)
            if k in self.images:
                x = self.cnns[str(k)](x.contiguous(memory_format=torch.channels_last))  # quicker
            parts.append(x if x.dim() == 2 else x.reshape(-1, math.prod(x.shape[1:])))
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
