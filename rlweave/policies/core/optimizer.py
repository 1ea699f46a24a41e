"""One step down a loss: gradients, accumulation, clipping and any of torch's optimisers."""

import copy
from collections.abc import Callable, Iterable
from itertools import zip_longest
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn

from rlweave.framework.errors import ConfigError
from rlweave.policies.core import speed
from rlweave.policies.core.dial import Dial
from rlweave.policies.core.options import OptimizerOptions
from rlweave.policies.core.peers import Peers
from rlweave.policies.core.torch_optimizers import (
    BareAdam,
    OptimizerFactory,
    kind_of,
    parameters_of,
    repoint,
    settings_of,
    torch_optimizer,
)
from rlweave.policies.watch import untraced

_GRAD = attrgetter("grad")


class Optimizer(nn.Module):
    """Trains the modules and parameters among `parts`, at the rate that `rate_name` schedules.

    Attributes:
        trained: The parameters that are not frozen. After an update each has its `.grad`.
        step: A tensor that counts the calls of `minimize`.
        rate: A dial that shows the learning rate.
    """

    step: Tensor
    pending: Tensor

    def __init__(
        self,
        parts: Iterable[Any],
        options: OptimizerOptions,
        device: torch.device,
        *,
        rate_name: str = "learning_rate",
        factory: OptimizerFactory | None = None,
        compile: bool = False,
    ) -> None:
        super().__init__()
        self._parts = [part for part in parts if isinstance(part, nn.Module | Tensor)]
        self.options, self.rate_name, self._compiles = options, rate_name, compile
        self.rate = Dial(getattr(options, rate_name), device)
        self.register_buffer("step", torch.zeros((), device=device))
        # The gradients that are summed so far, and whether this update ends their step.
        self.register_buffer("pending", torch.zeros((), device=device), persistent=False)
        self.is_stepping, self.peers = True, Peers()
        # Python's numbers would be made tensors at each step.
        self._one = torch.ones((), device=device)
        self._most_norm = torch.tensor(options.max_grad_norm or 0.0, device=device)
        self._inner = torch_optimizer(self._all_parameters(), options, self.rate.number, factory)
        self._initial = settings_of(self._inner)
        self._first_state = {p: copy.deepcopy(x) for p, x in self._inner.state.items()}
        self._traced_step: Any = None
        self.trained: list[Tensor] = []
        self._grads: list[Tensor] = []
        self._make_gradients()

    @property
    def torch_optimizer(self) -> torch.optim.Optimizer:
        """torch's own object, for a scheduler or a hook."""
        if isinstance(self._inner, BareAdam):
            self._inner, self._traced_step = self._inner.whole(), None
            now = settings_of(self._inner)
            self._initial = [now[0] | self._initial[0]]
        return self._inner

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._inner.param_groups

    def _all_parameters(self) -> list[Tensor]:
        lists = (x.parameters() if isinstance(x, nn.Module) else [x] for x in self._parts)
        return list(dict.fromkeys(weight for each in lists for weight in each))

    def _make_gradients(self) -> None:
        before = dict(zip(self.trained, self._grads, strict=True))
        self.trained = [p for p in parameters_of(self) if p.requires_grad]
        for weight in self.trained:
            if weight.dtype != torch.float32 or weight.device != self.step.device:
                raise ConfigError(
                    f"a trained parameter is {weight.dtype} on {weight.device}; make it float32 "
                    f"on {self.step.device}, or freeze it"
                )
        for weight in {*before, *parameters_of(self)} - set(self.trained):
            weight.grad = None  # torch's optimisers step whatever has one
        self._is_dense = all(map(Tensor.is_contiguous, self.trained))
        if self.param_groups[0].get("fused") and not self._is_dense:
            for group in self.torch_optimizer.param_groups:
                group["fused"] = None  # it would misread their memory
        if self._compiles or not self._is_dense:
            self._grads = self._stretches = [torch.zeros_like(p) for p in self.trained]
        else:  # one vector is clipped in fewer calls; a compiled graph takes no such views
            sizes = [p.numel() for p in self.trained]
            self._stretches = [self.step.new_zeros(sum(sizes))]
            views = zip(self._stretches[0].split(sizes), self.trained, strict=True)
            self._grads = [view.view(p.shape) for view, p in views]
        for weight, grad in zip(self.trained, self._grads, strict=True):
            if weight in before:
                grad.copy_(before[weight])
        self._addresses = [*map(Tensor.data_ptr, self._grads)]
        self._traced_step = None

    # Stepping

    @untraced
    def begin_update(self, is_stepping: bool) -> None:
        vars(self)["is_stepping"] = is_stepping  # a module's own setattr is slow
        self.rate.set(self._inner.param_groups[0]["lr"])
        if self._traced_step is not None:
            self._traced_step.prepare()

    @untraced
    def prepare_graph(self) -> bool:
        """Catch up with any edit before a compiled update. False if that must run eagerly."""
        self._attach_gradients()
        if self._traced_step is None or not self._traced_step.is_current():
            self._traced_step = speed.traced_step(self._inner, kind_of(self._inner), self.trained)
        return self._traced_step.is_traceable()

    def minimize(self, loss: Tensor) -> Tensor:
        """Take one step down the loss. Returns the gradient's norm, before it is scaled down.

        With `accumulate`, only the last of that many updates steps, down their mean gradient.
        Among several learners, the loss is taken for a mean over this one's rows.
        """
        accumulates = self.options.accumulate > 1
        if not self.trained:
            return torch.zeros_like(self.step)
        if not self.peers.is_alone:
            loss = loss * self.peers.share
        if torch.compiler.is_compiling():
            grads = torch.autograd.grad(loss, self.trained, materialize_grads=True)
            for kept, grad in zip(self._grads, grads, strict=True):
                kept.copy_(grad + torch.where(self.pending > 0, kept, 0) if accumulates else grad)
        else:
            self._backward(loss, accumulates)
        with torch.no_grad():
            self.step.add_(self._one)
            if accumulates:
                self.pending.add_(1)
                if not self.is_stepping:
                    return self._norm() / self.pending
                for stretch in self._stretches:
                    stretch.div_(self.pending)
                self.pending.zero_()
            if not self.peers.is_alone:
                self._add_up_gradients()
            norm = self._clip()
            if torch.compiler.is_compiling():
                self._traced_step(self._grads)
            else:
                self._eager_step()
        return norm

    @untraced
    def _backward(self, loss: Tensor, accumulates: bool) -> None:
        has_moved = [*map(Tensor.data_ptr, self._grads)] != self._addresses
        if has_moved or all(map(Tensor.is_contiguous, self.trained)) != self._is_dense:
            self._make_gradients()  # after a copy, or a network's `to`
        self._attach_gradients()
        for stretch in self._stretches:
            stretch.masked_fill_(self.pending == 0, 0) if accumulates else stretch.zero_()
        torch.autograd.backward(loss, inputs=self.trained)

    @untraced
    def _eager_step(self) -> None:
        self._inner.step()

    def _attach_gradients(self) -> None:
        if not all(map(is_, map(_GRAD, self.trained), self._grads)):  # as after `zero_grad`
            for weight, grad in zip(self.trained, self._grads, strict=True):
                weight.grad = grad

    def _add_up_gradients(self) -> None:
        if len(self._stretches) == 1:
            self.peers.add_up(self._stretches[0])
            return
        self.peers.add_up(flat := torch.cat([x.flatten() for x in self._grads]))
        sums = flat.split([x.numel() for x in self._grads])
        for grad, total in zip(self._grads, sums, strict=True):
            grad.copy_(total.view(grad.shape))

    def _norm(self) -> Tensor:
        if len(self._stretches) == 1:
            return torch.linalg.vector_norm(self._stretches[0])
        return torch.stack([(x * x).sum() for x in self._stretches]).sum().sqrt()

    def _clip(self) -> Tensor:
        if (limit := self.options.max_grad_value) is not None:
            for stretch in self._stretches:
                stretch.clamp_(-limit, limit)
        norm = self._norm()
        if self.options.max_grad_norm is not None:
            shrink = torch.minimum(self._most_norm / norm, self._one)
            for stretch in self._stretches:
                stretch.mul_(shrink)
        return norm

    # Changing and saving

    def rebind(self, successor: Callable[[Any], Any], *, keep_state: bool) -> None:
        """Train the parts as they are built now. A new parameter joins the first group."""
        self._parts = [x for x in map(successor, self._parts) if x is not None]
        repoint(self._inner, successor, keep_state=keep_state)
        groups, wanted = self.param_groups, self._all_parameters()
        others = {p for group in groups[1:] for p in group["params"]}
        firsts = [*(p for p in wanted if p not in others), *groups[0]["params"]]
        groups[0]["params"][:] = dict.fromkeys(firsts)
        self._make_gradients()

    def reset(self) -> None:
        self.load({"state": {}})
        self._inner.state.update({p: copy.deepcopy(x) for p, x in self._first_state.items()})
        self.step.zero_()

    def saved(self) -> dict[str, Any]:
        """Of the settings, only those that have changed: the others follow the options."""
        pairs: Any = zip_longest(settings_of(self._inner), self._initial, fillvalue={})
        changes = [
            {key: x for key, x in now.items() if key not in first or x != first[key]}
            for now, first in pairs
        ]
        states = self._inner.state_dict()["state"].items()
        # A compiled update makes Adam's moments before their first step, and an eager one at it.
        begun = {k: x for k, x in states if "exp_avg" not in x or x.get("step", 1)}
        saved = {"state": begun, "changes": changes}
        if self.options.accumulate > 1 and self.pending:
            saved |= {"pending": self.pending, "gradients": self._grads}
        return saved

    def load(self, saved: dict[str, Any]) -> None:
        inner, weights = self._inner, parameters_of(self)
        for k, state in saved["state"].items():
            moment = state.get("exp_avg")
            if k >= len(weights) or (moment is not None and moment.shape != weights[k].shape):
                raise ValueError("it trained other parameters")
        for group, first in zip(self.param_groups, self._initial, strict=False):
            group.update(first)
        inner.load_state_dict(inner.state_dict() | {"state": saved["state"]})
        for group, changes in zip(self.param_groups, saved.get("changes", ()), strict=False):
            group.update(changes)
        self.pending.fill_(float(saved.get("pending", 0)))
        for kept, grad in zip(self._grads, saved.get("gradients", ()), strict=False):
            kept.copy_(grad)
        self._traced_step = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_traced_step": None}
