"""All that happens around a learner's `update`: schedules, modes, random state and compiling."""

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from rlweave.framework.errors import ConfigError, suggest
from rlweave.framework.limits import require_room
from rlweave.framework.tree import first_leaf
from rlweave.policies.core import speed
from rlweave.policies.core.dial import Dial
from rlweave.policies.core.memory import with_histories
from rlweave.policies.core.optimizer import Optimizer
from rlweave.policies.core.torch_optimizers import parameters_of
from rlweave.policies.watch import untraced

_UNTRACEABLE = "an optimiser's step cannot be traced"


class Updater:
    def __init__(self, learner: Any, compile: bool) -> None:
        self._learner = learner
        self.dials: dict[str, tuple[Dial, float]] = {}  # each with its default
        update = functools.partial(_update, learner)
        self.compiled: Any = speed.compiled(update, learner.device, self._run) if compile else None
        self._checked_version, self._is_traceable = -1, True
        self._looked_in: Any = None  # the stretch in which it last looked for edits

    @property
    def path(self) -> str:
        if self.compiled is not None:
            return self.compiled.path if self._is_traceable else f"eager, because {_UNTRACEABLE}"
        why = speed.obstacle(self._learner.device) or "compile is off"
        return f"eager, because {why if self._learner.peers.is_alone else 'learners share it'}"

    def dial(self, name: str, default: float) -> Dial:
        dial = self.dials[name][0] if name in self.dials else Dial(default, self._learner.device)
        self.dials[name] = dial, default
        return dial

    @untraced
    def __call__(self, batch: dict[str, Any], scheduled: Mapping[str, float]) -> dict[str, Tensor]:
        learner = self._learner
        structure, progress = learner._structure, learner.progress
        if self._looked_in is not structure.stretch or not structure.stretch.is_open:
            self._look_for_edits()
        rates = self._scheduled_rates(scheduled) if scheduled else []
        for name, (dial, default) in self.dials.items():
            dial.set(scheduled.get(name, default))
        rows = first_leaf(batch.get("obs", batch)).shape[0]
        if learner._normalizers and (progress.counts_batches or self._checked_version < 0):
            learner._follow_batch(batch)
        if self._checked_version != structure.version:
            learner.check_batch(batch)
            _require_all_trained(learner)
            _require_rows_apart(learner)
            _require_room_to_update(learner, rows)
            self._checked_version = structure.version
        inputs, is_stepping = learner.update_inputs(rows), learner.is_due(1)
        undo = [_set_rate(optimizer, rate) for optimizer, rate in rates]
        for optimizer in structure.optimizers:
            optimizer.begin_update(is_stepping)
        try:
            if self._may_run_compiled(batch, rows):
                output = self.compiled.variant(is_stepping, structure, batch, *inputs)
            else:
                structure.stretch.is_open = False  # a user's modules may run
                output = self._run(_update, learner, batch, *inputs)
        finally:
            for restore in undo:
                restore()
        progress.updates += 1
        return output

    def _look_for_edits(self) -> None:
        structure = self._learner._structure
        structure.refresh_for_update()
        if self.compiled is not None:
            self._is_traceable = all([x.prepare_graph() for x in structure.optimizers])  # noqa: C419
        self._looked_in = structure.stretch

    def _run(self, function: Callable[..., Any], *inputs: Any) -> Any:
        """In training mode, and with the learner's own random state."""
        learner, structure = self._learner, self._learner._structure
        structure.is_busy, mode = True, structure.mode
        try:
            mode.switch(True)
            return learner.progress.run(learner.device, function, *inputs)
        finally:
            mode.switch(False)
            structure.is_busy = False

    def _may_run_compiled(self, batch: dict[str, Any], rows: int) -> bool:
        if "weight" in batch:  # short minibatches come in every size, and each would compile
            progress = self._learner.progress
            progress.most_rows = max(progress.most_rows, rows)
            if rows < progress.most_rows:
                return False
        return self.compiled is not None and self._is_traceable

    def _scheduled_rates(self, scheduled: Mapping[str, float]) -> list[tuple[Any, float]]:
        """Each optimiser that has another rate for this update."""
        rates, known = {}, self._optimizers_by_rate()
        for name in sorted(scheduled, key="learning_rate".__ne__):  # a particular name wins
            if name not in known and name not in self.dials:
                names = [*known, *self.dials]
                advice = suggest(name, names) if names else "it has no optimiser and no dial"
                raise ConfigError(f"{name!r} cannot be scheduled; {advice}")
            for optimizer in known.get(name, ()):
                rates[id(optimizer)] = optimizer, scheduled[name]
        return list(rates.values())

    def _optimizers_by_rate(self) -> dict[str, list[Any]]:
        """Ours go by their option. torch's go by `learning_rate`, and by their own names."""
        known: dict[str, list[Any]] = {}
        for name, held in self._learner._structure.held.items():
            if isinstance(held, Optimizer):
                known.setdefault(held.rate_name, []).append(held)
            elif isinstance(held, torch.optim.Optimizer):
                for rate in ("learning_rate", f"{name.replace('.', '_')}_learning_rate"):
                    known.setdefault(rate, []).append(held)
        return known


def _update(learner: Any, batch: dict[str, Any], *inputs: Any) -> Any:
    # Looked up at each call, as it may be assigned.
    return learner.update(with_histories(batch), *inputs)


def _set_rate(optimizer: Any, rate: float) -> Callable[[], None]:
    """Until the result is called. The optimiser's groups keep their proportions."""
    own: list[float] = []

    def replace(*_: Any) -> None:
        own[:] = [group["lr"] for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group["lr"] = rate * (group["lr"] / own[0] if own[0] else 1.0)

    def restore(*_: Any) -> None:
        for group, before in zip(optimizer.param_groups, own, strict=True):
            group["lr"] = before

    if isinstance(optimizer, Optimizer):
        replace()
        return restore
    # Only around each step, so that a scheduler that runs in the update keeps its own course.
    hooks = ExitStack()
    hooks.enter_context(optimizer.register_step_pre_hook(replace))
    hooks.enter_context(optimizer.register_step_post_hook(restore))
    return hooks.close


def _require_room_to_update(learner: Any, rows: int) -> None:
    """Each trained layer's output and its gradient, at the least."""
    layers = [x for x in learner._structure.modules.values() if isinstance(x, torch.nn.Linear)]
    width = sum(layer.out_features for layer in layers if layer.weight.requires_grad)
    settings = {"batch_size": rows, "hidden_sizes": learner.options.hidden_sizes}
    require_room(8 * rows * width, f"an update on {rows:,} rows", settings, learner.device)


def _require_rows_apart(learner: Any) -> None:
    for name, module in learner._structure.modules.items() if learner.is_on_policy else ():
        if "BatchNorm" in type(module).__name__ and getattr(module, "running_mean", 0) is None:
            raise ConfigError(
                f"{name} normalises by whichever rows share a batch, so an update could not find "
                "the probabilities that the policy acted with; use LayerNorm"
            )


def _require_all_trained(learner: Any) -> None:
    structure, kinds = learner._structure, Optimizer | torch.optim.Optimizer
    optimizers = [held for held in structure.held.values() if isinstance(held, kinds)]
    trained = {p for each in optimizers for p in parameters_of(each)}
    trained.update(p for inner in structure.learners.values() for p in inner.parameters())
    for key, weight in learner.named_parameters() if optimizers else ():
        # Beside torch's own optimisers, a hand-made target network is often left unfrozen.
        is_suspect = structure.optimizers or key not in structure.built_weights
        if is_suspect and weight.requires_grad and weight not in trained:
            raise ConfigError(
                f"no optimiser of this {type(learner).__name__} trains {key}; put it inside a "
                "network that one trains, give it to an optimiser, or freeze it"
            )
