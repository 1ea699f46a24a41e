"""A wide perceptron as one step of autograd, with oneDNN for its large products.

It serves eager updates on AMD processors from Zen 5 on. There MKL, with which torch multiplies
float32, takes twice as long.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlweave.policies.accel.processor import THIN, is_wide_amd

IS_QUICKER = is_wide_amd() and torch.backends.mkldnn.is_available()
_LEAST_WIDTH, _LEAST_TERMS = 128, 2**23  # below these, oneDNN's call takes the gain

# By the names that oneDNN and torch share. Their slopes follow from their outputs.
ACTIVATIONS: dict[type, str] = {nn.ReLU: "relu", nn.Tanh: "tanh"}


def is_large(rows: int, weight: Tensor) -> bool:
    return rows * weight.numel() >= _LEAST_TERMS and min(weight.shape) >= _LEAST_WIDTH


def takes(x: Tensor, weight: Tensor) -> bool:
    """False for what only torch's own layers do: other inputs, casts, tracing and transforms."""
    return (
        x.shape[1:] == weight.shape[1:]
        and x.dtype == weight.dtype == torch.float32
        and x.is_cpu
        and weight.is_cpu
        and x.layout == torch.strided
        and bool(torch.backends.mkldnn.enabled)
        and not torch.overrides.has_torch_function((x, weight))
        and not torch.is_autocast_enabled("cpu")
        and not torch.jit.is_tracing()
        and not torch._C._are_functorch_transforms_active()
        and torch.autograd.forward_ad._current_level < 0
    )


def perceptron(
    activation: str, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]
) -> Tensor:
    """The last layer has no activation."""
    turned = [weight.t() for weight in weights]
    if torch.is_grad_enabled():
        return _Perceptron.apply(activation, x, *turned, *biases)
    return _outputs(activation, x, turned, biases)[-1]


def _by_onednn(a: Tensor, b: Tensor, bias: Tensor | None = None, then: str = "none") -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(a, b.t(), bias, then, [], "")


def _outputs(
    activation: str, x: Tensor, turned: Sequence[Tensor], biases: Sequence[Tensor]
) -> list[Tensor]:
    """The input, and what each layer gives."""
    outputs, rows = [x], x.shape[0]
    for k, weight in enumerate(turned):
        is_last = k + 1 == len(turned)
        if is_large(rows, weight) and not torch.is_grad_enabled():  # oneDNN's has no gradient
            x = _by_onednn(x, weight, biases[k], "none" if is_last else activation)
        elif is_last:
            x = torch.addmm(biases[k], x, weight)
        else:
            x = torch.addmm(biases[k], x, weight.contiguous() if x.shape[1] < THIN else weight)
            x = x.relu_() if activation == "relu" else x.tanh_()
        outputs.append(x)
    return outputs


def _by_torch(a: Tensor, b: Tensor) -> Tensor:
    return b.t().mm(a.t()).t() if b.shape[1] < THIN <= a.shape[0] else a.mm(b)


def _is_wanted(node: Any) -> bool:
    """Whether this backward pass needs the node's gradient."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # its slow answer for a leaf that `autograd.grad` was asked about
        return True


class _Perceptron(torch.autograd.Function):
    """Computes only the gradients that are asked for: an actor's loss skips a critic's weights."""

    @staticmethod
    def forward(ctx: Any, activation: str, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.activation, ctx.layers = activation, (n := len(parameters) // 2)
        *inputs, output = _outputs(activation, x, parameters[:n], parameters[n:])
        ctx.save_for_backward(*parameters, *inputs)
        return output

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), saved, n = output_grads, ctx.saved_tensors, ctx.layers
        turned, inputs = saved[:n], saved[2 * n :]
        if torch.is_grad_enabled():  # for a second derivative, which needs their graph
            inputs = _outputs(ctx.activation, inputs[0], turned, saved[n : 2 * n])
        is_plain = not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
        source, *nodes = [node for node, _ in ctx.next_functions]
        grads: list[Tensor | None] = [None] * (2 * n)
        for k in reversed(range(n)):
            x, weight = inputs[k], turned[k]
            product = _by_onednn if is_plain and is_large(x.shape[0], weight) else _by_torch
            if is_trained := _is_wanted(nodes[k]):
                grads[k] = product(grad.t(), x).t()
            if is_trained or _is_wanted(nodes[n + k]):
                grads[n + k] = grad.sum(0)
            if k == 0 and not _is_wanted(source):
                return None, None, *grads
            grad = product(grad, weight.t())
            if k and ctx.activation == "relu":
                grad = torch.ops.aten.threshold_backward.default(grad, x, 0)
            elif k:
                grad = torch.ops.aten.tanh_backward.default(grad, x)
        return None, grad, *grads
