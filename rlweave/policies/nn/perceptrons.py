"""The stock multilayer perceptron, and its quick ways through an eager update."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from rlweave.policies.accel import onednn
from rlweave.policies.accel.processor import THIN, is_amd

_BATCHES_TWINS = is_amd()  # on Intel processors it is slower
_ACTIVATIONS: dict[str, Any] = {"tanh": nn.Tanh, "elu": nn.ELU, "silu": nn.SiLU}
_ELEMENTWISE = frozenset({nn.ReLU, *_ACTIVATIONS.values()})
_ACTIVATIONS["relu"] = partial(nn.ReLU, inplace=True)


def _thin_linear(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    is_eager_update = torch.is_grad_enabled() and not torch.compiler.is_compiling()
    may_copy = is_eager_update and input.dim() == 2 and bias is not None
    if may_copy and input.shape[0] * weight.shape[0] >= 2**15:  # or the copy takes the gain
        return torch.addmm(bias, input, weight.t().contiguous())
    return nn.functional.linear(input, weight, bias)


class ThinLinear(nn.Linear):
    """For few inputs. With the weight laid out the other way, both gradients are quick ones."""

    def forward(self, input: Tensor) -> Tensor:
        return _thin_linear(input, self.weight, self.bias)


class ReducedLinear(nn.Linear):
    """Multiplies in bfloat16 while `is_reduced`. Weights, bias and output stay float32."""

    is_reduced = False
    cpu_has_format = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))

    def forward(self, input: Tensor) -> Tensor:
        if not self.is_reduced:
            return super().forward(input)
        x, weight = input.bfloat16(), self.weight.bfloat16()
        if x.is_cpu and not (self.cpu_has_format or torch.compiler.is_compiling()):
            # The same terms and sums: torch's own emulation takes up to 40 times as long. Compiled
            # code would drop this rounding, so there the product is `bound_product`'s.
            x, weight = x.float(), weight.float()
        return nn.functional.linear(x, weight).bfloat16().float() + self.bias


_PRODUCTS: dict[type, Any] = {nn.Linear: nn.functional.linear, ThinLinear: _thin_linear}


def _may_skip_calls() -> bool:
    return not (torch.compiler.is_compiling() or nn.modules.module._has_any_global_hook())


def _is_hooked(module: nn.Module) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


class MLP(nn.Sequential):
    """Runs plain layers itself: calling a small module costs as much as what it computes."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only this form)
            if _may_skip_calls():
                return self._directly(input)
        for layer in self:
            input = layer(input)
        return input

    @torch.jit.unused
    def _directly(self, x: Tensor) -> Tensor:
        if onednn.IS_QUICKER and (output := _by_onednn(self, x)) is not None:
            return output
        layer: Any
        for layer in self._modules.values():
            kind, weights = type(layer), layer._parameters
            if _is_hooked(layer):
                x = layer(x)
            elif kind in _PRODUCTS and len(weights) == 2:
                x = _PRODUCTS[kind](x, weights["weight"], weights["bias"])
            elif kind is nn.ReLU and layer.inplace:
                x = torch.relu_(x)
            else:
                x = layer.forward(x)
        return x


def mlp(
    inputs: int, hidden: Sequence[int], outputs: int, activation: str, *, reduced: bool = False
) -> nn.Sequential:
    """`reduced` spares the first and last layers: they are cheap, and their precision matters."""
    layers: list[nn.Module] = []
    for k, (before, after) in enumerate(pairwise([inputs, *hidden, outputs])):
        kind: Any = ThinLinear if before < THIN <= after else nn.Linear
        kind = ReducedLinear if reduced and 0 < k < len(hidden) else kind
        layers += [kind(before, after), _ACTIVATIONS[activation]()]
    return MLP(*layers[:-1])


def side_by_side(first: nn.Module, second: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    """`first(x).squeeze(1)` and `second(x).squeeze(1)`.

    On several threads of an AMD processor, two plain MLPs run as one batch. Each then stays on its
    own cores, and its activations in their caches.
    """
    is_worth_it = _BATCHES_TWINS and _may_skip_calls() and x.is_cpu and torch.get_num_threads() > 1
    is_worth_it = is_worth_it and not (onednn.IS_QUICKER and _has_large_layer(first, x))
    if not (is_worth_it and (form := _plain_form(first)) and form == _plain_form(second)):
        return first(x).squeeze(1), second(x).squeeze(1)
    both = x.t().expand(2, -1, -1)  # [network, feature, row]
    pairs: Any = zip(first._modules.values(), second._modules.values(), strict=True)
    for one, other in pairs:
        if weights := one._parameters:
            weight = torch.stack([weights["weight"], other._parameters["weight"]])
            bias = torch.stack([weights["bias"], other._parameters["bias"]])
            both = torch.baddbmm(bias.unsqueeze(2), weight, both)
        elif type(one) is nn.ReLU and one.inplace:
            both = both.relu_()
        else:
            both = one.forward(both)
    one, other = (both.squeeze(1) if both.shape[1] == 1 else both.mT).unbind()
    return one, other


def _has_large_layer(network: nn.Module, x: Tensor) -> bool:
    layer: Any
    for layer in network._modules.values():
        weight = layer._parameters.get("weight") if type(layer) is nn.Linear else None
        if weight is not None and x.dim() == 2 and onednn.is_large(x.shape[0], weight):
            return True
    return False


def _by_onednn(network: MLP, x: Tensor) -> Tensor | None:
    """Its output, if it is wide, and has plain layers with one activation between them."""
    if not _has_large_layer(network, x):
        return None
    layers: Any = [*network._modules.values()]
    kinds = {*map(type, layers[1::2])}
    activation = onednn.ACTIVATIONS.get(kinds.pop()) if len(kinds) == 1 else None
    if not activation or len(layers) % 2 == 0 or any(map(_is_hooked, layers)):
        return None
    weights, biases = [], []
    for layer in layers[::2]:
        if not _is_plain_linear(layer):
            return None
        weights.append(layer._parameters["weight"])
        biases.append(layer._parameters["bias"])
    return (
        onednn.perceptron(activation, x, weights, biases) if onednn.takes(x, weights[0]) else None
    )


def _is_plain_linear(layer: nn.Module) -> bool:
    weights = layer._parameters
    return type(layer) in _PRODUCTS and len(weights) == 2 and weights["bias"] is not None


def _plain_form(network: Any) -> list[Any] | None:
    """What its layers compute, or `None` if a user has added or changed something."""
    if type(network) is not MLP or _is_hooked(network):
        return None
    form: list[Any] = []
    layer: Any
    for layer in network._modules.values():
        kind, weights = type(layer), layer._parameters
        if _is_hooked(layer):
            return None
        is_linear = _is_plain_linear(layer)
        if not (is_linear or kind in _ELEMENTWISE):
            return None
        form.append(weights["weight"].shape if is_linear else (kind, vars(layer).get("alpha")))
    return form
