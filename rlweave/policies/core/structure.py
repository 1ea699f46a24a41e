"""Keeps a learner's optimisers, targets and modes true to its modules, whatever is done to them."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from rlweave.framework.edits import Stretch, may_edit
from rlweave.framework.errors import ConfigError
from rlweave.policies.core.extra_state import beginning_of, find_held
from rlweave.policies.core.optimizer import Optimizer
from rlweave.policies.core.target import Target, hooks_of, layout_of
from rlweave.policies.core.torch_optimizers import repoint
from rlweave.policies.nn.networks import ReducedConv2d, ReducedLinear
from rlweave.policies.watch import LIVE_TABLES, Expired, Watch

EXTRA_LOSSES = ("extra_loss", "extra_critic_loss")


def is_extra(name: str) -> bool:
    """Whether this module or weight belongs to an extra loss, which acting does not need."""
    return name.replace("inner.", "").partition(".")[0] in EXTRA_LOSSES


def frozen_among(modules: Sequence[nn.Module]) -> set[nn.Module]:
    """Each module whose parameters are all frozen, with everything inside it."""
    frozen: set[nn.Module] = set()
    for module in modules:
        if module not in frozen and {p.requires_grad for p in module.parameters()} == {False}:
            frozen.update(module.modules())
    return frozen


class UpdateMode:
    """Switches the `training` modules to training mode, and the `reduced` layers to bfloat16.

    Dropout, batch statistics and bfloat16 are for updates, never for acting.
    """

    def __init__(self, training: Sequence[nn.Module], reduced: Sequence[nn.Module]) -> None:
        # A class with a `train` of its own, as to freeze batch norms, decides for its parts.
        self._deciding = [
            m for m in training if type(m).train is not nn.Module.train or "training" not in vars(m)
        ]
        inside, wanted = {m for x in self._deciding for m in x.modules()}, set(training)
        self._held_back = [module for module in inside if module not in wanted]
        self._flagged = [(m, "training") for m in training if m not in inside]
        kinds = ReducedLinear, ReducedConv2d
        self._flagged += [(m, "is_reduced") for m in reduced if isinstance(m, kinds)]
        self.has_batch_statistics = any(hasattr(m, "track_running_stats") for m in training)

    def switch(self, on: bool) -> None:
        # `Module.train` and `setattr` take longer than a small update's forward pass.
        for module, flag in self._flagged:
            module.__dict__[flag] = on
        for module in reversed(self._deciding):
            module.train(on)
        for module in self._held_back:
            module.training = False


class Structure:
    """What a learner is made of, as of the last `refresh`.

    Attributes:
        version: Rises whenever a layer, weight or hook is added, removed, replaced or frozen.
        learners: The learners directly inside this one, by name. They keep their own structure.
        modules: All its other modules, by name.
        held: Optimisers, schedulers and whatever else has state but is no module, by name.
    """

    def __init__(self, learner: Any) -> None:
        self._learner = learner
        self.watch: Watch = Expired()
        self.version, self.is_busy, self.stretch = 0, False, Stretch()
        self.learners: dict[str, Any] = {}
        self.modules: dict[str, nn.Module] = {}
        self.held: dict[str, Any] = {}
        self.optimizers: list[Optimizer] = []
        self.beginnings: dict[Any, Any] = {}  # by held object, its state when it was first seen
        self.mode = UpdateMode([], [])
        self.loading: list[Any] = []  # held state that waits for the weights to be loaded
        self.load_errors: list[str] = []
        self.built_weights: set[str] = set()
        self._targets: list[Target] = []
        self._parts: dict[str, Any] = {}
        self._layout: Any = None
        self._as_built: Any = None

    def refresh(self, *, is_loading: bool = False) -> None:
        """Catch up with any change. It is cheap if there is none, and does nothing in an update."""
        if self.watch.holds_in(self.stretch) or self.is_busy:
            return
        with torch.inference_mode(False), torch.no_grad():  # what it makes must serve in updates
            self._catch_up(is_loading)

    def begin(self, stretch: Stretch) -> None:
        self.stretch = stretch
        if may_edit(*[getattr(self._learner, name) for name in self._learner._run_as_python]):
            stretch.is_open = False
        if self.learners:
            self.refresh()  # one of them may have been replaced
        for inner in self.learners.values():
            inner._structure.begin(stretch)

    def refresh_for_update(self) -> None:
        self.refresh()
        for target in self._targets:
            if not target.mirror():
                self.expire()
                self.refresh()

    def _catch_up(self, is_loading: bool) -> None:
        learner = self._learner
        for name, weight in learner.named_parameters():
            if nn.parameter.is_lazy(weight):
                raise ConfigError(f"{name} is lazy and has no shape yet; call its layer once first")
        learner.prepare.take_stock()
        self._find_modules()
        for inner in self.learners.values():
            inner._structure.refresh(is_loading=is_loading)
        if any(module.training for module in learner.modules()):
            learner.eval()
        self._find_held()
        self._rebind(is_loading)
        self.mode = self._make_mode()
        self.watch = self._make_watch()

    def rescan(self) -> None:
        """`refresh`, and find what it can miss: an optimiser that was replaced inside a list."""
        self.refresh()
        self._find_held()

    def _find_held(self) -> None:
        self.held = find_held(self.modules, ignored=self._learner.rng)
        self.optimizers = [x for x in self.held.values() if isinstance(x, Optimizer)]
        for each in self.held.values():
            if id(each) not in map(id, self.beginnings) and (first := beginning_of(each)):
                self.beginnings[each] = first

    def expire(self) -> None:
        self.watch = Expired()

    def _find_modules(self) -> None:
        self.learners, self.modules = {}, {}
        for name, module in self._learner.named_modules(remove_duplicate=False):
            if not name.startswith(tuple(f"{inner}." for inner in self.learners)):
                is_inner = name and isinstance(vars(module).get("_structure"), Structure)
                (self.learners if is_inner else self.modules)[name] = module
        self._targets = [x for x in dict.fromkeys(self.modules.values()) if isinstance(x, Target)]

    def _rebind(self, is_loading: bool) -> None:
        before, now = self._parts, self._named_parts()
        names, present = {id(x): name for name, x in before.items()}, set(map(id, now.values()))

        def successor(part: Any) -> Any:
            """What has taken its place, or `None`. Something from outside stays as it is."""
            return (
                part if id(part) in present or id(part) not in names else now.get(names[id(part)])
            )

        for target in self._targets:
            target.rebind(lambda part: successor(part) or part)
        self._find_modules()  # a target may have a new copy
        flags = [p.requires_grad for p in self._learner.parameters()]
        if (layout := (layout_of(self._learner), flags)) != self._layout:
            for each in self.held.values() if before else ():
                if isinstance(each, Optimizer):
                    each.rebind(successor, keep_state=is_loading)
                elif isinstance(each, torch.optim.Optimizer):
                    repoint(each, successor, keep_state=is_loading)
            self.version += 1
        self._layout, self._parts = layout, self._named_parts()

    def _named_parts(self) -> dict[str, Any]:
        learner, each = self._learner, {"remove_duplicate": False}
        return {**dict(learner.named_modules(**each)), **dict(learner.named_parameters(**each))}

    def _make_mode(self) -> UpdateMode:
        own = {name: module for name, module in self.modules.items() if name}
        still = frozen_among(list(own.values()))
        still.update(m for inner in self.learners.values() for m in inner.modules())
        if self._learner.is_on_policy:  # it must find the probabilities that it acted with
            still.update(module for name, module in own.items() if not is_extra(name))
        training = [module for module in dict.fromkeys(own.values()) if module not in still]
        return UpdateMode(training, list(own.values()) if self._learner._is_reduced else [])

    def _make_watch(self) -> Watch:
        modules = list(self._learner.modules())
        tables = [vars(module).get(name) for module in modules for name in LIVE_TABLES]
        readings: Any = [
            (attrgetter("training"), modules),
            (len, [vars(module) for module in modules]),
            (attrgetter("requires_grad"), list(self._learner.parameters())),
        ]
        return Watch(tables, readings=readings)

    # What it was built as

    def mark_built(self) -> None:
        self.expire()
        self.refresh()
        self._as_built = self._outline()
        self.built_weights = set(dict(self._learner.named_parameters()))

    def is_as_built(self) -> bool:
        """Whether building it again would give networks that compute the same."""
        self.refresh()
        return self._outline() == self._as_built

    def _outline(self) -> list[Any]:
        outline: list[Any] = []
        for name, module in self.modules.items():
            if not (is_extra(name) or name.startswith("prepare.") or isinstance(module, Optimizer)):
                own: list[tuple[str, Tensor]] = list(module.named_parameters(recurse=False))
                shapes = [(key, x.shape) for key, x in own]
                outline += [(name, type(module), module.extra_repr(), hooks_of(module), shapes)]
        return outline
