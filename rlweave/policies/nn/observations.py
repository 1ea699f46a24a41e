"""From a tree of raw observations to a vector of features."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from rlweave.envs.spaces import Codec, Leaf
from rlweave.framework.errors import ConfigError
from rlweave.framework.tree import Tree, leaf_at, unflatten
from rlweave.policies.nn.moments import Normalizer
from rlweave.policies.nn.networks import cnn

_MOST_ONE_HOT_VALUES = 1_000_000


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


class _Image(nn.Module):
    """Gives [batch, channels, height, width], scaled to at most 1. A stack joins the channels."""

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        a, b, c = (1, *leaf.shape)[-3:]
        self.channels_last = b != c and (a == b or c < a)
        self.size = (a, b) if self.channels_last else (b, c)
        self.channels = leaf.size // math.prod(self.size)
        top = float(leaf.bounds()[1].max())
        self.scale = 1 / top if 1 < top < math.inf else 1.0

    def forward(self, x: Tensor) -> Tensor:
        x = x.movedim(-1, -3) if self.channels_last else x
        return x.reshape(-1, self.channels, *self.size).float() * self.scale


class Preprocessor(nn.Module):
    """Gives each leaf as float32: one-hot, image-shaped, or as it is. It has no parameters."""

    def __init__(self, codec: Codec, normalize: bool) -> None:
        super().__init__()
        self.paths = [leaf.path for leaf in codec.leaves]
        self.steps = nn.ModuleList(_step_for(leaf, normalize) for leaf in codec.leaves)
        self.is_plain_box = codec.is_plain and isinstance(self.steps[0], _Float)
        self.example = [np.zeros((2, *leaf.shape), leaf.dtype) for leaf in codec.leaves]

    def forward(self, obs: Tree) -> Tree:
        if self.is_plain_box:  # the usual case, spared two calls through modules
            return obs.float()
        prepared = [step(leaf_at(obs, self.paths[k])) for k, step in enumerate(self.steps)]
        return unflatten(zip(self.paths, prepared, strict=True))

    def dummy(self) -> Tree:
        """Two prepared observations, to measure a network's output with."""
        return self(unflatten(zip(self.paths, map(torch.from_numpy, self.example), strict=True)))

    def normalizers(self) -> list[tuple[tuple[str, ...], Normalizer]]:
        pairs = zip(self.paths, self.steps, strict=True)
        return [(path, step) for path, step in pairs if isinstance(step, Normalizer)]


class _Float(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.float()


def _step_for(leaf: Leaf, normalize: bool) -> nn.Module:
    if leaf.is_image:
        return _Image(leaf)
    if leaf.is_box:
        return Normalizer(leaf.shape) if normalize else _Float()
    return _Float() if type(leaf.space).__name__ == "MultiBinary" else _OneHot(leaf)


class Encoder(nn.Module):
    """The default encoder: a CNN for each image, and all the leaves side by side."""

    def __init__(self, preprocessor: Preprocessor) -> None:
        super().__init__()
        self.paths = preprocessor.paths
        self.cnns = nn.ModuleDict(
            {
                str(k): cnn(step.channels, step.size)
                for k, step in enumerate(preprocessor.steps)
                if isinstance(step, _Image)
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
                x = self.cnns[str(k)](x)
            parts.append(x if x.dim() == 2 else x.reshape(-1, math.prod(x.shape[1:])))
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
