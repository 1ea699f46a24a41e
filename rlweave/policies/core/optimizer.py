"""The parts of an update that change weights, in a form that compiles with the rest of it."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlweave.policies.accel.waking import KeepAwake
from rlweave.policies.core.options import NetworkOptions

_BETA1, _BETA2 = 0.9, 0.999
# Moments above these floors take more than this many steps to become subnormal.
FLUSH_PERIOD, _LEAST_MEAN, _LEAST_SQUARE = 256, 1e-22, 1e-34


class Dial:
    """A number that may change between updates. As a tensor it causes no recompiling."""

    def __init__(self, value: float, device: torch.device) -> None:
        self.value, self.tensor = value, torch.tensor(float(value), device=device)

    def set(self, value: float) -> None:
        if value != self.value:
            self.value = value
            self.tensor.fill_(value)

    def may_count(self) -> bool:
        """False if a term with this weight can be skipped. A compiled graph must keep it."""
        return torch.compiler.is_compiling() or self.value != 0


class Optimizer(nn.Module):
    """Adam (Kingma and Ba, 2015) or RAdam (Liu et al., 2020), with gradients and clipping."""

    step: Tensor
    factors: Tensor

    def __init__(self, parameters: Iterable[Tensor], options: NetworkOptions, rate: Dial) -> None:
        super().__init__()
        self.trained = [p for p in dict.fromkeys(parameters) if p.requires_grad]
        self.options, self.rate = options, rate
        self.means = [torch.zeros_like(p) for p in self.trained]
        self.squares = [torch.zeros_like(p) for p in self.trained]
        self.register_buffer("step", torch.zeros_like(rate.tensor))
        for k in range(len(self.trained)):
            self.register_buffer(f"mean_{k}", self.means[k])
            self.register_buffer(f"square_{k}", self.squares[k])
        self.register_buffer("factors", rate.tensor.new_zeros(3), persistent=False)
        self.prepare_step()
        self.register_load_state_dict_post_hook(Optimizer.prepare_step)
        # For eager updates: one vector for the whole gradient, and a view of it per parameter.
        sizes = [p.numel() for p in self.trained]
        self._flat = rate.tensor.new_zeros(sum(sizes))
        self._views = [
            v.view(p.shape) for v, p in zip(self._flat.split(sizes), self.trained, strict=True)
        ]
        self._one = torch.ones_like(self.step)  # a Python 1 would be made a tensor at each step
        self.keep_awake = KeepAwake(self.step.device, terms=0)  # until a learner knows its batches
        self._can_fuse = options.optimizer == "adam" and all(
            p.is_contiguous() for p in self.trained
        )

    def minimize(self, loss: Tensor) -> Tensor:
        """Take one step down the loss. Returns the gradient's norm, before it is scaled down."""
        self.keep_awake()
        grads = self._gradients(loss)
        with torch.no_grad():
            self.step.add_(self._one)
            if self._can_fuse and not torch.compiler.is_compiling():
                return self._fused_step(grads)
            return self._plain_step(grads)

    def _gradients(self, loss: Tensor) -> Sequence[Tensor]:
        if torch.compiler.is_compiling() or type(loss) is not Tensor or loss.dim():
            return torch.autograd.grad(loss, self.trained, materialize_grads=True)
        # The call that `grad` ends in. Its checks take a tenth of a small network's backward pass.
        seed, weights = torch.ones_like(loss), tuple(self.trained)
        grads = torch.autograd.graph._engine_run_backward(
            (loss,), (seed,), False, False, weights, True, accumulate_grad=False
        )
        return [torch.zeros_like(weights[k]) if x is None else x for k, x in enumerate(grads)]

    def _plain_step(self, grads: Sequence[Tensor]) -> Tensor:
        if (limit := self.options.max_grad_value) is not None:
            grads = [grad.clamp(-limit, limit) for grad in grads]
        norm = torch.stack([(grad * grad).sum() for grad in grads]).sum().sqrt()
        if (limit := self.options.max_grad_norm) is not None:
            shrink = (limit / norm).clamp(max=1.0)
            grads = [grad * shrink for grad in grads]
        adaptive, plain, epsilon = self.factors.unbind()
        adaptive, plain = adaptive * self.rate.tensor, plain * self.rate.tensor
        for k, weight in enumerate(self.trained):
            mean, square = self.means[k], self.squares[k]
            mean.add_((grads[k] - mean) * (1 - _BETA1))
            square.add_((grads[k] * grads[k] - square) * (1 - _BETA2))
            weight.sub_(mean * (adaptive / (square.sqrt() + epsilon) + plain))
        self.prepare_step()
        return norm

    def prepare_step(self, *_: Any) -> None:
        """Set a, b and ε for the next step, Δ = −rate·m·(a / (√v + ε) + b).

        This is done a step ahead, or the compiler would move it into the loops over the weights.
        It is in float64, because 1 − β^t nearly cancels.
        """
        t = self.step.double() + 1
        unbias, fill = 1 / (1 - _BETA1**t), 1 - _BETA2**t
        adaptive, plain, epsilon = unbias * fill.sqrt(), 0 * t, fill.sqrt()
        if self.options.optimizer == "radam":
            most = 2 / (1 - _BETA2) - 1
            rho = most - 2 * t * (1 - fill) / fill
            squared = (rho - 4) * (rho - 2) * most / ((most - 4) * (most - 2) * rho)
            # Until the variance estimate can be trusted, RAdam is SGD with momentum.
            adaptive = torch.where(rho > 5, adaptive * squared.abs().sqrt(), 0.0)
            plain, epsilon = torch.where(rho > 5, 0.0, unbias), torch.ones_like(t)
        self.factors.copy_(torch.stack([adaptive, plain, epsilon * self.options.adam_epsilon]))

    def _fused_step(self, grads: Sequence[Tensor]) -> Tensor:
        """The same step in a handful of calls: an eager update's cost is mostly dispatch."""
        flat, options = self._flat, self.options
        torch._foreach_copy_(self._views, list(grads))
        if options.max_grad_value is not None:
            flat.clamp_(-options.max_grad_value, options.max_grad_value)
        norm = flat.dot(flat).sqrt_()
        if options.max_grad_norm and (size := norm.item()) > options.max_grad_norm:
            flat.mul_(options.max_grad_norm / size)
        torch._fused_adam_(
            self.trained,
            self._views,
            self.means,
            self.squares,
            [],
            [self.step] * len(grads),
            lr=self.rate.value,
            beta1=_BETA1,
            beta2=_BETA2,
            weight_decay=0.0,
            eps=options.adam_epsilon,
            amsgrad=False,
            maximize=False,
        )
        self.keep_awake()
        return norm

    def flush(self) -> None:
        """Zero the moments that are too small to move a weight.

        Those of a dead unit would decay to subnormal numbers and stay there, and each operation
        on one takes an Intel processor over a hundred cycles.
        """
        for moments, least in ((self.means, _LEAST_MEAN), (self.squares, _LEAST_SQUARE)):
            for moment in moments:
                moment.masked_fill_(moment.abs() < least, 0.0)

    def reset(self) -> None:
        for buffer in self.buffers():
            buffer.zero_()
        self.prepare_step()


def optimizers_of(learner: nn.Module) -> list[Optimizer]:
    return [module for module in learner.modules() if isinstance(module, Optimizer)]


class Target(nn.Module):
    """A copy of a network that follows it slowly. Call it like the network."""

    def __init__(self, source: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.network = copy.deepcopy(source).requires_grad_(False).eval()
        self.rate = Dial(0.0, device)  # the share of the gap that `follow` closes
        self._sources, self._copies = _float_state(source), _float_state(self.network)

    def forward(self, *inputs: Any) -> Any:
        return self.network(*inputs)

    def follow(self) -> None:
        if torch.compiler.is_compiling():
            for k, weight in enumerate(self._copies):
                weight.lerp_(self._sources[k].detach(), self.rate.tensor)
        elif self.rate.value:
            with torch.no_grad():
                torch._foreach_lerp_(self._copies, self._sources, self.rate.value)


def _float_state(network: nn.Module) -> list[Tensor]:
    return [t for t in (*network.parameters(), *network.buffers()) if t.is_floating_point()]
