"""The rules that `check_policy` holds a policy to as a torch module. Each gives what is wrong."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from rlweave.framework import Task, as_arrays

# Gives a new policy, and a task that trains it.
Trial: TypeAlias = Callable[[], AbstractContextManager[tuple[Any, Task[Any]]]]


class NotApplicable(Exception):
    pass


def _train(task: Task[Any]) -> None:
    ctx = task.ctx
    task.run(max_train_iters=ctx.train_iter + 4, max_iterations=ctx.iteration + 1000)


def _module(policy: Any) -> nn.Module:
    if not isinstance(policy, nn.Module):
        raise NotApplicable("the policy is no nn.Module")
    return policy


def _actions(policy: Any, task: Task[Any]) -> np.ndarray:
    obs = torch.linspace(-1, 1, 64).unsqueeze(1).expand(-1, *task.objects["env"].obs.shape[1:])
    with policy.evaluating(0) if hasattr(policy, "evaluating") else nullcontext():
        if hasattr(policy, "reset"):
            policy.reset(np.ones(len(obs), bool))
        return as_arrays(policy.collect(obs.contiguous(), deterministic=True)[0])


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    named = (*module.named_parameters(), *module.named_buffers())
    return {name: x.detach().clone() for name, x in named}


def _moved(before: dict[str, Tensor], module: nn.Module) -> str | None:
    now = _tensors(module)
    return next((name for name, x in before.items() if not torch.equal(x, now[name])), None)


def eval_mode(trial: Trial) -> str | None:
    """Acting moves no statistics, and drops out no units."""
    with trial() as (policy, task):
        module = _module(policy)
        _train(task)
        before, first = _tensors(module), _actions(policy, task)
        if name := _moved(before, module):
            return f"acting changes {name}; keep modules in eval mode outside the update"
        if not np.array_equal(first, _actions(policy, task)):
            return "deterministic actions vary; keep modules in eval mode outside the update"
    return None


def frozen(trial: Trial) -> str | None:
    """A frozen layer keeps its statistics."""
    with trial() as (policy, task):
        layers = [m for m in _module(policy).modules() if getattr(m, "track_running_stats", False)]
        layers = [layer.requires_grad_(False) for layer in layers if list(layer.parameters())]
        if not layers:
            raise NotApplicable("no layer has running statistics")
        before = _tensors(holder := nn.ModuleList(layers))
        _train(task)
        name = _moved(before, holder)
    return name and f"a frozen layer's {name.partition('.')[2]} changes; leave it in eval mode"


def new_weights(trial: Trial) -> str | None:
    """Acting uses the parameters that the policy has now."""
    chosen = []
    for assign in (False, True):
        with trial() as (policy, task), torch.random.fork_rng(devices=[]):
            module = _module(policy)
            _actions(policy, task)
            torch.default_generator.manual_seed(0)
            new = {x: torch.randn(x.shape).to(x) for x in module.parameters()}
            state = {k: new[x] for k, x in module.named_parameters(remove_duplicate=False)}
            module.load_state_dict(state, strict=False, assign=assign)
            chosen.append(_actions(policy, task))
    is_alike = np.allclose(chosen[0], chosen[1], atol=1e-4)
    return None if is_alike else "acting misses a new Parameter; look modules up as they are called"


def first_ratio(trial: Trial) -> str | None:
    """An on-policy update finds the probabilities that the policy acted with."""
    with trial() as (policy, task):
        if "advantage" not in getattr(policy, "reads", ()):
            raise NotApplicable("the policy is not on-policy")
        with _training_layers(_module(policy)) as seen:
            _train(task)
        kl = task.ctx.metrics.summary().get("train/approx_kl")
    if seen:
        return f"{seen[0]} is in training mode in the update, so the first ratio is not 1"
    return f"the least KL of any update is {kl.min:.2g}, not 0" if kl and kl.min > 1e-6 else None


@contextmanager
def _training_layers(policy: nn.Module) -> Iterator[list[str]]:
    """The layers that depend on their mode, and run in training mode."""
    seen: list[str] = []
    hooks = [
        module.register_forward_pre_hook(lambda m, _, name=name: seen.extend([name] * m.training))
        for name, module in policy.named_modules()
        if "extra" not in name and any(x in type(module).__name__ for x in ("Dropout", "BatchNorm"))
    ]
    try:
        yield seen
    finally:
        for hook in hooks:
            hook.remove()


def resume(trial: Trial) -> str | None:
    """A run that is loaded from its state goes on as the original does."""
    with trial() as (first, task), trial() as (second, other), torch.random.fork_rng(devices=[]):
        _module(first)
        _train(task)
        other.load_state_dict(copy.deepcopy(task.state_dict()))
        for seed, each in enumerate((task, other)):
            torch.default_generator.manual_seed(seed)
            _train(each)
        name = _moved(_tensors(first), second)
    return name and (
        f"after a resume {name} differs; its state must hold its optimisers, schedulers, counters "
        "and random generators, as a Learner's does"
    )


RULES = {
    "EvalMode": eval_mode,
    "Frozen": frozen,
    "NewWeights": new_weights,
    "FirstRatio": first_ratio,
    "Resume": resume,
}
