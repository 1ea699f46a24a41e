"""Builds torch's optimisers from a name or a factory."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.optim.adam import adam

from rlweave.framework.errors import ConfigError, suggest
from rlweave.policies.core.options import OptimizerOptions

OptimizerFactory: TypeAlias = Callable[..., torch.optim.Optimizer]


def torch_optimizer(
    parameters: list[Tensor],
    options: OptimizerOptions,
    rate: float,
    factory: OptimizerFactory | None,
) -> Any:
    """A factory gets `lr` too, if it takes that keyword and has not been given one."""
    name = options.optimizer.lower() if factory is None else "the optimiser's factory"
    make: Any = _named(options.optimizer) if factory is None else factory
    takes, keywords = inspect.signature(make).parameters, options.optimizer_keywords()
    for key in keywords.keys() - takes.keys():
        raise ConfigError(f"{name} takes no {key}; leave that out, or choose another optimizer")
    if len(keywords.get("betas", "..")) != 2:
        raise ConfigError(f"betas must be two numbers, such as 0.9 0.999, not {options.betas}")
    if "lr" in takes and not (isinstance(factory, functools.partial) and "lr" in factory.keywords):
        keywords["lr"] = rate
    if name in ("adam", "adamw", "radam"):
        keywords.setdefault("eps", options.adam_epsilon)
    if name in ("adam", "adamw") and all(p.is_contiguous() for p in parameters):
        keywords["fused"] = True
        if name == "adam" and max(keywords.get("betas", [0])) < 1:
            return BareAdam(parameters, **keywords)
    groups: Any = parameters or [{"params": []}]  # torch refuses an empty list
    try:
        made = make(groups, **keywords)
    except ValueError as error:
        raise ConfigError(f"{name} cannot train these networks: {error}") from error
    if not isinstance(made, torch.optim.Optimizer):
        raise ConfigError(f"{name} must return a torch.optim.Optimizer, not {made!r}")
    closure = inspect.signature(made.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise ConfigError(
            f"{type(made).__name__} computes the loss again in each step; choose another "
            "optimizer, or hold this one in a Learner of your own"
        )
    return made


def _named(name: str) -> Any:
    kinds = {
        key.lower(): kind
        for key, kind in vars(torch.optim).items()
        if isinstance(kind, type) and torch.optim.Optimizer in kind.__mro__[1:]
    }
    kinds.pop("sparseadam", None)  # it takes only sparse gradients
    if name.lower() not in kinds:
        raise ConfigError(f"optimizer cannot be {name!r}; {suggest(name, kinds)}")
    return kinds[name.lower()]


def kind_of(optimizer: Any) -> type:
    return torch.optim.Adam if type(optimizer) is BareAdam else type(optimizer)


class BareAdam:
    """`torch.optim.Adam`'s state and arithmetic, without its class.

    That imports torch's compiler, which takes two seconds, and doubles the time of a small step.
    """

    def __init__(self, parameters: list[Tensor], **settings: Any) -> None:
        usual = {"betas": (0.9, 0.999), "weight_decay": 0.0}
        self.param_groups = [{"params": parameters, **usual, **settings}]
        self.state: dict[Tensor, dict[str, Tensor]] = defaultdict(dict)

    def step(self) -> None:
        (group,) = self.param_groups
        weights = [p for p in group["params"] if p.requires_grad]
        states = [self.state[p] or self._begin(p) for p in weights]
        adam(
            weights,
            [p.grad for p in weights],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            fused=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )

    def _begin(self, weight: Tensor) -> dict[str, Tensor]:
        moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
        self.state[weight] = {"step": weight.new_zeros(()), **moments}
        return self.state[weight]

    def state_dict(self) -> dict[str, Any]:
        weights = self.param_groups[0]["params"]
        return {"state": {k: self.state[p] for k, p in enumerate(weights) if p in self.state}}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        weights = self.param_groups[0]["params"]
        self.state.clear()
        for k, state in saved["state"].items():
            self.state[weights[k]] = {name: x.to(weights[k].device) for name, x in state.items()}

    def whole(self) -> torch.optim.Adam:
        """torch's own object, which goes on from here bit for bit."""
        settings = dict(self.param_groups[0])
        made = torch.optim.Adam(settings.pop("params"), **settings)
        made.state.update(self.state)
        return made


def repoint(optimizer: Any, successor: Callable[[Any], Any], *, keep_state: bool) -> None:
    """Put each replaced parameter's successor in its place, and drop those that are gone."""
    for group in optimizer.param_groups:
        pairs = [(old, successor(old)) for old in group["params"]]
        group["params"][:] = dict.fromkeys(new for _, new in pairs if isinstance(new, Tensor))
        for old, new in pairs:
            if new is not old and (state := optimizer.state.pop(old, None)) and keep_state:
                optimizer.state[new] = state


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def settings_of(optimizer: Any) -> list[dict[str, Any]]:
    """A rate that is adapted on a device comes as a number."""
    groups = [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]
    return [x | {"lr": float(x["lr"])} if isinstance(x.get("lr"), Tensor) else x for x in groups]
