"""Finds a pipeline's learners, and refuses a pipeline whose processes would drift apart."""

from typing import Any

import torch
from torch import nn

from rlweave.framework import ConfigError, Task
from rlweave.framework.declare import Declaration, walk
from rlweave.policies import Learner

_ALONE = {
    "remote_collector": "each learner collects for itself, so leave out the workers",
    "remote_evaluator": "the first learner evaluates, so leave out the remote evaluation",
    "subtask": "its inner task would train in each process apart",
    "design_setter": "each process would choose a design of its own",
    "design_recorder": "each process would write the same file",
    "reward_saver": "each process would write the same file",
}


def learners_of(task: Task[Any]) -> list[Learner[Any]]:
    """Each once, those inside others too."""
    modules = [used for used in task.objects.values() if isinstance(used, nn.Module)]
    found = (x for module in modules for x in module.modules() if isinstance(x, Learner))
    return list(dict.fromkeys(found))


def trained_by(step: Declaration) -> list[Any]:
    """What this middleware updates, if it is a trainer."""
    is_trainer = any(name.partition(".")[0] == "train_output" for name in step.writes)
    return [used for used in step.uses.values() if is_trainer and hasattr(used, "learn")]


def require_shareable(task: Task[Any]) -> None:
    steps = list(walk(task.steps))
    for step in (step for step in steps if step.name in _ALONE):
        raise _refusal(f"it has {step.name}, and {_ALONE[step.name]}")
    advice = "build it on Learner, with optimisers from make_optimizer"
    for name, used in task.objects.items():
        if isinstance(used, torch.optim.Optimizer):
            raise _refusal(f"{name} steps by each process's own gradients; {advice}")
    for used in (used for step in steps for used in trained_by(step)):
        if not _steps_through_ours(used):
            raise _refusal(f"{type(used).__name__} would learn in each process apart; {advice}")
    if not learners_of(task):
        raise _refusal(f"no middleware names a learner in its `uses`; {advice}")


def _steps_through_ours(used: Any) -> bool:
    if not isinstance(used, Learner):
        return False
    structures = [x._structure for x in used.modules() if isinstance(x, Learner)]
    for structure in structures:
        structure.rescan()
    held = [x for structure in structures for x in structure.held.values()]
    ours = [x for structure in structures for x in structure.optimizers]
    inside = [x._inner for x in ours]  # which a learner may keep for a scheduler
    is_torchs = (isinstance(x, torch.optim.Optimizer) and x not in inside for x in held)
    return bool(ours) and not any(is_torchs)


def _refusal(reason: str) -> ConfigError:
    return ConfigError(f"this pipeline cannot have several learners: {reason}. Or use one process")
