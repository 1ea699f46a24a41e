"""A slowly following copy of a network."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rlweave.policies.core.dial import Dial
from rlweave.policies.nn.networks import copied


class Target(nn.Module):
    """A copy of `source` that `follow` moves towards it, by the share in the dial `rate`.

    Call it like the network. In a `Learner` it takes on the source's new layers and hooks.
    """

    def __init__(self, source: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.network = _frozen_copy(source)
        self.rate = Dial(0.0, device)
        self._original = [source]  # in a list, or it would become a child
        self._layout, self._settings = layout_of(source), self._current_settings()
        self._link()

    def forward(self, *inputs: Any) -> Any:
        return self.network(*inputs)

    def follow(self) -> None:
        if not self.rate.may_be_nonzero():
            return
        with torch.no_grad():
            for own, source in self._pairs:
                if own.is_floating_point():
                    own.lerp_(source, self.rate.tensor)
                else:
                    own.copy_(torch.where(self.rate.tensor > 0, source, own))

    def _link(self) -> None:
        own, self._sources = tensors_of(self.network), tensors_of(self._original[0])
        self._own = own
        alike = [k for k, x in self._sources.items() if k in own and own[k].shape == x.shape]
        self._pairs = [(own[name], self._sources[name]) for name in alike]

    def rebind(self, successor: Callable[[Any], Any]) -> None:
        """Follow the source as it is built now. Weights that were there before keep their lag."""
        source = self._original[0] = successor(self._original[0])
        if (layout := layout_of(source)) != self._layout:
            own = tensors_of(self.network)
            lagging = {x: own[name] for name, x in self._sources.items() if name in own}
            sources = tensors_of(source)
            # Where both were replaced, as by `load_state_dict(assign=True)`, both are meant.
            lagging |= {
                sources[name]: x
                for name, x in own.items()
                if name in sources and x is not self._own.get(name)
            }
            self.network, self._layout = _frozen_copy(source), layout
            for name, x in tensors_of(self.network).items():
                if (before := lagging.get(sources[name])) is not None and before.shape == x.shape:
                    x.detach().copy_(before)
        own_modules, settings = dict(self.network.named_modules()), self._current_settings()
        for (path, name), value in settings.items():
            if path in own_modules and self._settings.get((path, name)) != value:
                setattr(own_modules[path], name, value)
        self._settings = settings
        self._link()

    def _current_settings(self) -> dict[tuple[str, str], Any]:
        return {
            (path, name): value
            for path, module in self._original[0].named_modules()
            for name, value in vars(module).items()
            if isinstance(value, int | float | str) and name != "training"
        }

    def settings(self) -> list[tuple[nn.Module, str]]:
        """The source's plain attributes, such as a dropout rate, which the copy must share."""
        return [(self._original[0].get_submodule(path), name) for path, name in self._settings]


def _frozen_copy(source: nn.Module) -> nn.Module:
    return copied(source).requires_grad_(False).eval()


def tensors_of(network: nn.Module) -> dict[str, Tensor]:
    return {**dict(network.named_parameters()), **dict(network.named_buffers())}


class _Same:
    """Equal only to a wrapper of the very same object. Unlike an id, it survives a deep copy."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def layout_of(network: nn.Module) -> list[Any]:
    """Changes if a layer, weight or hook is added, removed or replaced."""
    parts: list[Any] = [(name, _Same(x)) for name, x in tensors_of(network).items()]
    for path, module in network.named_modules():
        parts += [(path, _Same(module), type(module), hooks_of(module))]
    return parts


def hooks_of(module: nn.Module) -> list[Any]:
    """Tells its forward hooks, and a `forward` that was assigned to it, from any others."""
    found = [x for name, x in vars(module).items() if "forward" in name and x]
    return [list(x) if isinstance(x, dict) else _Same(x) for x in found]
