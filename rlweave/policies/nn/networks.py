"""Small building blocks for networks."""

import copy
import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from types import ModuleType
from typing import Any, Literal

import torch
from torch import Tensor, nn

from rlweave.framework.errors import ConfigError
from rlweave.framework.limits import require_room
from rlweave.framework.tree import Tree

Activation = Literal["relu", "tanh", "elu", "silu"]

_ACTIVATIONS: dict[str, Any] = {"tanh": nn.Tanh, "elu": nn.ELU, "silu": nn.SiLU}
_ACTIVATIONS["relu"] = partial(nn.ReLU, inplace=True)
_MOST_LAYERS = 1_000
_BYTES_TO_TRAIN = 16  # a float32 weight, its gradient and Adam's two moments


class ReducedLinear(nn.Linear):
    """Multiplies in bfloat16 while `is_reduced`. Weights, bias and output stay float32."""

    is_reduced = False

    def forward(self, input: Tensor) -> Tensor:
        if not self.is_reduced:
            return super().forward(input)
        return nn.functional.linear(input.bfloat16(), self.weight.bfloat16()).float() + self.bias


class ReducedConv2d(nn.Conv2d):
    """Works in bfloat16 while `is_reduced`, and gives that to the next layer. Weights do not."""

    is_reduced = False

    def forward(self, input: Tensor) -> Tensor:
        if not self.is_reduced:
            return super().forward(input)
        assert self.bias is not None
        operands = input.bfloat16(), self.weight.bfloat16(), self.bias.bfloat16()
        return nn.functional.conv2d(*operands, self.stride, self.padding)


def require_room_to_train(weights: int, settings: dict[str, Any]) -> None:
    require_room(weights * _BYTES_TO_TRAIN, f"a network of {weights:,} weights", settings)


def mlp(
    inputs: int, hidden: Sequence[int], outputs: int, activation: str, *, reduced: bool = False
) -> nn.Sequential:
    """A multilayer perceptron. With `reduced`, updates use bfloat16 between its hidden layers.

    The first and last layers are spared: they are cheap, and their precision matters.
    """
    if len(hidden) > _MOST_LAYERS:
        raise ConfigError(f"hidden_sizes has {len(hidden):,} layers; the limit is {_MOST_LAYERS:,}")
    sizes = list(pairwise([inputs, *hidden, outputs]))
    settings = {
        "hidden_sizes": tuple(hidden),
        "the width of its input or output": (inputs, outputs),
    }
    require_room_to_train(sum(before * after for before, after in sizes), settings)
    layers: list[nn.Module] = []
    for k, (before, after) in enumerate(sizes):
        kind = ReducedLinear if reduced and 0 < k < len(hidden) else nn.Linear
        layers += [kind(before, after), _ACTIVATIONS[activation]()]
    return nn.Sequential(*layers[:-1])


def cnn(channels: int, size: tuple[int, int], *, reduced: bool = False) -> nn.Sequential:
    """The network of Mnih et al. (2015), or a smaller one for images under 36 pixels."""
    given, is_large = size, min(size) >= 36
    shapes = [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if is_large else [(16, 4, 2), (32, 3, 2)]
    conv, linear = (ReducedConv2d, ReducedLinear) if reduced else (nn.Conv2d, nn.Linear)
    layers: list[nn.Module] = []
    for width, kernel, stride in shapes:
        padding = 0 if is_large else 1
        layers += [conv(channels, width, kernel, stride, padding), nn.ReLU()]
        height, breadth = ((side + 2 * padding - kernel) // stride + 1 for side in size)
        channels, size = width, (height, breadth)
    require_room_to_train(512 * channels * math.prod(size), {"the picture's size": given})
    last = linear(channels * math.prod(size), 512 if is_large else 128)
    return orthogonal(nn.Sequential(*layers, nn.Flatten(), last, nn.ReLU()), math.sqrt(2))


def orthogonal(network: nn.Sequential, last_gain: float) -> nn.Sequential:
    """Orthogonal weights and zero biases. A small last gain starts a policy near uniform."""
    layers = [layer for layer in network if isinstance(layer, nn.Linear | nn.Conv2d)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight, last_gain if layer is layers[-1] else math.sqrt(2))
        assert layer.bias is not None
        nn.init.zeros_(layer.bias)
    return network


def output_width(name: str, network: Any, example: Tree, wanted: int | None = None) -> int:
    """Run a user's network on an example batch of two, and check what it gives."""
    if not isinstance(network, nn.Module):
        raise ConfigError(f"{name} must be a torch.nn.Module, not a {type(network).__name__}")
    try:
        with torch.no_grad():
            output = network.cpu().eval()(example)
    except (RuntimeError, TypeError, LookupError, AttributeError) as error:
        given = list(example.shape) if isinstance(example, Tensor) else f"keys {list(example)}"
        raise ConfigError(f"{name} cannot take its input ({given}): {error}") from error
    shape = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
    if len(shape) != 2 or shape[0] != 2 or wanted not in (None, shape[1]):
        raise ConfigError(
            f"{name} must return [batch, {wanted or 'features'}]; for a batch of 2 it gave {shape}"
        )
    return output.shape[1]


def refers_to(value: Any, parts: set[int], depth: int = 3) -> bool:
    """Whether it is, or holds, one of the objects with these ids, or any module."""
    if id(value) in parts or isinstance(value, nn.Module):
        return True
    if isinstance(value, dict):
        inside = list(value.values())
    elif isinstance(value, list | tuple | set):
        inside = list(value)
    elif isinstance(value, partial):
        inside = [value.func, value.args, value.keywords]
    else:
        inside = [getattr(value, "__self__", None), *getattr(value, "__dict__", {}).values()]
    is_deep = depth and value is not None and not isinstance(value, type | ModuleType | Tensor)
    return bool(is_deep) and any(refers_to(x, parts, depth - 1) for x in inside)


def copied(network: nn.Module) -> nn.Module:
    """Its layers and weights, copied. Hooks and plain attributes are shared, as code is."""
    parts = set(map(id, (*network.parameters(), *network.buffers())))
    tables, memo = vars(nn.Module()), {}
    for module in network.modules():
        for name, value in (
            () if isinstance(module, torch.jit.ScriptModule) else vars(module).items()
        ):
            hooks = value.values() if name in tables and "hooks" in name else ()
            for each in hooks if name in tables else [value]:
                if not refers_to(each, parts):
                    memo[id(each)] = each
    return copy.deepcopy(network, memo)


def reinitialized(network: nn.Module) -> nn.Module:
    """A copy with new random weights."""
    twin = copied(network)
    for layer in twin.modules():
        if hasattr(layer, "reset_parameters"):
            layer.reset_parameters()  # type: ignore[operator]
    return twin


class Dueling(nn.Module):
    """Q = V + A − mean(A), from a row [V, A…] (Wang et al., ICML 2016)."""

    def forward(self, x: Tensor) -> Tensor:
        advantage = x[:, 1:]
        return x[:, :1] + advantage - advantage.mean(1, keepdim=True)


class TwinCritic(nn.Module):
    """Two Q-functions over one encoder. Actions are in [-1, 1]."""

    def __init__(self, encoder: nn.Module, first: nn.Module, second: nn.Module) -> None:
        super().__init__()
        self.encoder, self.first, self.second = encoder, first, second
        for part in encoder.modules():  # it may be a copy of the actor's, with its memory
            if type(part).__name__ == "Recurrent":
                vars(part)["acts"] = False

    def forward(self, prepared: Tree, action: Tensor) -> tuple[Tensor, Tensor]:
        x = torch.cat([self.encoder(prepared), action], 1)
        return self.first(x).squeeze(1), self.second(x).squeeze(1)

    def first_only(self, prepared: Tree, action: Tensor) -> Tensor:
        return self.first(torch.cat([self.encoder(prepared), action], 1)).squeeze(1)
