"""A slowly following copy of a network."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rlweave.policies.core.dial import Dial
from rlweave.policies.nn.networks import copied, refers_to
from rlweave.policies.watch import MODULE_TABLES, Watch


class Target(nn.Module):
    """A copy of `source` that `follow` moves towards it, by the share in the dial `rate`.

    Call it like the network. In a `Learner` it takes on the source's new layers and hooks.
    """

    def __init__(self, source: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.network = _frozen_copy(source)
        self.rate = Dial(0.0, device)
        self._original = [source]  # in a list, or it would become a child
        self._layout: Any = layout_of(source)
        self._note_settings()
        self._link()

    def forward(self, *inputs: Any) -> Any:
        return self.network(*inputs)

    def follow(self) -> None:
        if not self.rate.may_be_nonzero():
            return
        with torch.no_grad():
            for own, source in self._weights:
                own.lerp_(source, self.rate.tensor)
            for layer, original, name in self._statistics:  # a forward pass may assign them anew
                own, source = getattr(layer, name), getattr(original, name)
                moved = own.lerp(source, self.rate.tensor) if own.is_floating_point() else source
                # An infinite entry, as in a mask, has no point in between.
                moved = torch.where(moved.isfinite(), moved, source)
                own.copy_(torch.where(self.rate.tensor > 0, moved, own))

    def _link(self) -> None:
        own, self._sources = tensors_of(self.network), tensors_of(self._original[0])
        self._own = own
        alike = [k for k, x in self._sources.items() if k in own and own[k].shape == x.shape]
        self._weights = [(own[k], x) for k in alike if _is_weight(x := self._sources[k])]
        places = [name.rpartition(".") for name in alike if not _is_weight(self._sources[name])]
        self._statistics = [
            (self.network.get_submodule(path), self._original[0].get_submodule(path), name)
            for path, _, name in places
        ]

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
            self._note_settings()
        _frozen(self.network)
        self._link()

    def _note_settings(self) -> None:
        modules = self._original[0].named_modules()
        self._settings = {path: (module, _plain_attributes(module)) for path, module in modules}
        noted = self._settings.values()
        entries = [(vars(module), name) for module, values in noted for name in values]
        self._watch = Watch(entries=entries, readings=[(len, [vars(x) for x, _ in noted])])

    def mirror(self) -> bool:
        """Pass on the source's new plain attributes. False if that takes a `rebind`."""
        if self._watch.holds():
            return True
        own, parts = dict(self.network.named_modules()), set(map(id, self._sources.values()))
        for path, (module, before) in self._settings.items():
            for name, value in _plain_attributes(module).items():
                if path in own and (name not in before or before[name] is not value):
                    if refers_to(value, parts):
                        self._layout = None
                    else:
                        vars(own[path])[name] = value
        self._note_settings()
        return self._layout is not None


def _is_weight(x: Tensor) -> bool:
    return isinstance(x, nn.Parameter) and x.is_floating_point()


def _plain_attributes(module: nn.Module) -> dict[str, Any]:
    is_scripted = isinstance(module, torch.jit.ScriptModule)
    items = () if is_scripted else vars(module).items()
    return {name: x for name, x in items if name not in (*MODULE_TABLES, "training")}


def _frozen_copy(source: nn.Module) -> nn.Module:
    return _frozen(copied(source)).eval()


def _frozen(network: nn.Module) -> nn.Module:
    for weight in network.parameters():
        weight.requires_grad_(False)
    return network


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
    parts: list[Any] = [(name, _Same(x)) for name, x in network.named_parameters()]
    parts += [(name, x.shape) for name, x in network.named_buffers()]  # often assigned anew
    for path, module in network.named_modules():
        parts += [(path, _Same(module), type(module), hooks_of(module))]
    return parts


def hooks_of(module: nn.Module) -> list[Any]:
    """Tells its forward hooks, and a `forward` that was assigned to it, from any others."""
    if isinstance(module, torch.jit.ScriptModule):
        return []
    found = [x for name, x in vars(module).items() if "forward" in name and x]
    return [list(x) if isinstance(x, dict) else _Same(x) for x in found]
