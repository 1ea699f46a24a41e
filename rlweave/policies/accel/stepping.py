"""A torch optimiser's step, in a form that compiles with the rest of an update."""

import functools
import weakref
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from rlweave.framework.devices import to_device, widest
from rlweave.policies.watch import Watch, untraced

_ADAMS = (torch.optim.Adam, torch.optim.AdamW, torch.optim.RAdam)
_MOMENTS = ("step", "exp_avg", "exp_avg_sq")
_HOOK_TABLES = [x for x in ("_backward_hooks", "_post_accumulate_grad_hooks") if hasattr(Tensor, x)]
_HOOK_READERS = tuple(map(attrgetter, _HOOK_TABLES))


def traced_step(optimizer: Any, kind: type, trained: list[Tensor]) -> "_Step":
    """Adam's family becomes a part of the graph. For any other, the graph calls back."""
    unusual = [g.get(key) for g in optimizer.param_groups for key in ("amsgrad", "maximize")]
    if kind in _ADAMS and not any((*unusual, *_hooks_of(optimizer))):
        return _AdamStep(optimizer, trained, is_rectified=kind is torch.optim.RAdam)
    return _CallBack(optimizer, trained)


def _hooks_of(optimizer: Any) -> list[Any]:
    return [x for name, x in vars(optimizer).items() if "step" in name and name.endswith("hooks")]


class _Step:
    """Call `prepare` before an update, and the object itself inside the graph."""

    def __init__(self, optimizer: Any, trained: list[Tensor], *tables: Any) -> None:
        self._optimizer, self._weights = optimizer, trained
        self._groups = optimizer.param_groups
        self._watch = Watch([*tables, *_hooks_of(optimizer)], readings=[(len, [self._groups])])

    @untraced
    def is_current(self) -> bool:
        return self._optimizer.param_groups is self._groups and self._watch.holds()

    @untraced
    def prepare(self) -> None: ...

    @untraced
    def is_traceable(self) -> bool:
        """False if a weight has a hook on its gradient, which a graph would leave out."""
        for read in _HOOK_READERS:  # noqa: SIM110 (a generator costs more than the rest)
            if any(map(read, self._weights)):
                return False
        return True


class _AdamStep(_Step):
    """Adam (Kingma and Ba 2015), AdamW (Loshchilov and Hutter 2019), RAdam (Liu et al. 2020)."""

    def __init__(self, optimizer: Any, trained: list[Tensor], *, is_rectified: bool) -> None:
        for weight in trained:
            state = optimizer.state[weight]
            if not state:
                state.update({name: torch.zeros_like(weight) for name in _MOMENTS[1:]})
            state["step"] = state.get("step", torch.zeros(())).to(weight.device)
        states = [optimizer.state[weight] for weight in trained]
        super().__init__(optimizer, trained, optimizer.state, *states)
        self._counts, self._means, self._squares = ([x[name] for x in states] for name in _MOMENTS)
        groups = optimizer.param_groups
        places = {weight: k for k, group in enumerate(groups) for weight in group["params"]}
        self._places, self._is_rectified = [places[weight] for weight in trained], is_rectified
        # 1 − βᵗ nearly cancels, so it is worked out in float64 where the device has that.
        device = trained[0].device if trained else torch.device("cpu")
        self._table = torch.zeros(len(trained), 6, dtype=widest(device), device=device)
        self._group_of = torch.tensor(self._places, device=device)
        self._numbers: Any = None
        self._decays = any(group["weight_decay"] for group in groups)

    @untraced
    def is_current(self) -> bool:
        decays = any(group["weight_decay"] for group in self._groups)
        return decays == self._decays and super().is_current()

    @untraced
    def prepare(self) -> None:
        numbers, rates = [], {}
        for k, group in enumerate(self._groups):
            if isinstance(rate := group["lr"], Tensor):  # it must not be read from its device
                rates[k], rate = rate, 0.0
            decay, is_apart = group["weight_decay"], group.get("decoupled_weight_decay")
            decays = (0, decay) if is_apart else (decay, 0)
            numbers.append((float(rate), *group["betas"], group["eps"], *decays))
        if numbers != self._numbers and self._places:
            rows = torch.tensor(numbers, dtype=self._table.dtype)[self._places]
            self._numbers, _ = numbers, self._table.copy_(to_device(rows, self._table.device))
        for k, rate in rates.items():
            self._table[:, 0] = torch.where(self._group_of == k, rate, self._table[:, 0])

    def __call__(self, grads: list[Tensor]) -> None:
        factors, size = self._factors(), len(grads)
        for k, weight in enumerate(self._weights):
            adaptive, plain, epsilon, new_mean, new_square, penalty, shrink = factors[k::size]
            grad = grads[k] + penalty * weight if self._decays else grads[k]
            mean, square = self._means[k], self._squares[k]
            mean.add_((grad - mean) * new_mean)
            square.add_((grad * grad - square) * new_square)
            size_of_step = adaptive / (square.sqrt() + epsilon)
            change = mean * (size_of_step + plain if self._is_rectified else size_of_step)
            weight.sub_(change + shrink * weight if self._decays else change)
            self._counts[k].add_(1)

    def _factors(self) -> Tensor:
        """For Δ = −m·(a / (√v + ε) + b). Joined, they are not computed again for each element."""
        rate, first, second, epsilon, penalty, decay = self._table.unbind(1)
        t = torch.stack(self._counts).to(rate.dtype) + 1
        plain, fill = rate / (1 - first**t), 1 - second**t
        adaptive = plain * fill.sqrt()
        if self._is_rectified:
            most = 2 / (1 - second) - 1
            rho = most - 2 * t * (1 - fill) / fill
            squared = (rho - 4) * (rho - 2) * most / ((most - 4) * (most - 2) * rho)
            # Until the variance estimate can be trusted, RAdam is SGD with momentum.
            adaptive = torch.where(rho > 5, adaptive * squared.abs().sqrt(), 0.0)
            plain = torch.where(rho > 5, 0.0, plain)
        else:
            epsilon = epsilon * fill.sqrt()
        rows = adaptive, plain, epsilon, 1 - first, 1 - second, penalty, rate * decay
        return torch.cat([row.float() for row in rows])


class _CallBack(_Step):
    def __init__(self, optimizer: Any, trained: list[Tensor]) -> None:
        super().__init__(optimizer, trained)
        _callbacks()[id(self)] = self
        self._handle = torch.tensor(id(self))  # as a number it would be a part of the graph

    def __call__(self, grads: list[Tensor]) -> None:
        moved = torch.ops.rlweave.step([x.detach() for x in self._weights], grads, self._handle)
        for weight, new in zip(self._weights, moved, strict=True):
            weight.copy_(new)

    @untraced
    def step_on(self, weights: list[Tensor], grads: list[Tensor]) -> None:
        """The optimiser's parameters point at these meanwhile."""
        before = [(weight.data, weight.grad) for weight in self._weights]
        try:
            self._point_at(list(zip(weights, (grad.clone() for grad in grads), strict=True)))
            self._optimizer.step()
        finally:
            self._point_at(before)

    @untraced
    def _point_at(self, pairs: list[tuple[Tensor, Any]]) -> None:
        for weight, (data, grad) in zip(self._weights, pairs, strict=True):
            weight.data, weight.grad = data, grad


@functools.cache
def _callbacks() -> Any:
    """Defines the operator. It takes only tensors, so it finds its optimiser by a number."""
    steps: Any = weakref.WeakValueDictionary()

    # It works on copies: the graph may still have to read the old weights.
    @torch.library.custom_op("rlweave::step", mutates_args=[], tags=[torch.Tag.cudagraph_unsafe])
    def step(weights: list[Tensor], grads: list[Tensor], handle: Tensor) -> list[Tensor]:
        steps[int(handle)].step_on(moved := [weight.clone() for weight in weights], grads)
        return moved

    step.register_fake(lambda weights, grads, handle: [*map(torch.empty_like, weights)])
    return steps
