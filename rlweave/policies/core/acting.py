"""What a policy needs in order to act: generators, a recurrent state, and a fast way to run."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlweave.framework.batch import as_arrays
from rlweave.framework.devices import to_device, to_device_of, torch_state, with_torch_state
from rlweave.framework.errors import ConfigError
from rlweave.framework.tree import Tree, first_leaf, flatten, map_leaves, unflatten
from rlweave.policies.core import speed

_INPUTS = ("obs", "noise", "mask", "state")
_SAVED = ("updates", "refreshed_at", "most_rows", "counts_batches", "layer_rng")


class ActingState:
    """Training, evaluation and `act` each have their own, so none disturbs another."""

    keeps_tensors = False  # it plays a tensor simulator

    def __init__(self, seed: int, stream: int) -> None:
        self.rng = np.random.default_rng([seed, stream])
        # What torch's global generator is set to while our layers run, as dropout draws on it.
        (layer_seed,) = np.random.SeedSequence([seed, stream, 1]).generate_state(1).tolist()
        self.layer_rng = torch_state(layer_seed)
        self.state: Any = None  # [env, state_size]
        self.before: Any = None  # what that was before the last step
        self._manager: int | None = None  # the id of the one whose episodes `state` is of

    def run(self, device: torch.device, function: Callable[..., Any], *inputs: Any) -> Any:
        """Call the function with this acting's random state in place of torch's global one."""
        result, self.layer_rng = with_torch_state(self.layer_rng, device, function, *inputs)
        return result

    def bind_env(self, manager: object, *, is_new: bool) -> None:
        if not is_new and self._manager not in (None, id(manager)):
            raise ConfigError(
                "this recurrent policy has since collected from other environments, and has lost "
                "its memory of these; collect from one environment manager at a time"
            )
        self._manager = id(manager)

    def state_for(self, rows: int, size: int) -> Any:
        if self.state is None:
            return np.zeros((rows, size), np.float32)
        if len(self.state) != rows:
            raise ConfigError(
                f"this recurrent policy is part-way through {len(self.state)} episodes and was "
                f"given {rows} observations; collect from one environment manager at a time"
            )
        return self.state

    def clear(self, finished: Any) -> None:
        if self.state is None:
            return
        if not (isinstance(self.state, Tensor) and isinstance(finished, Tensor)):
            finished = as_arrays(finished)
            if finished.all():
                self.state = None
                return
        self.state = self.state * ~to_device_of(finished, self.state)[:, None]


class Progress(ActingState):
    """The training acting, with the policy's counters. Not a Module: those are slow to touch."""

    updates = 0
    refreshed_at = -1  # the value of `updates` when the normaliser last changed
    most_rows = 0  # of any weighted batch so far
    counts_batches = False  # the normaliser has had no observations but those that it learns from

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in _SAVED}
        memory = None if self.state is None else as_arrays(self.state)
        return state | {"rng": self.rng.bit_generator.state, "state": memory}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in (*_SAVED, "state") if name in state})
        self.layer_rng, self.rng.bit_generator.state = self.layer_rng.cpu(), state["rng"]


class ActionRunner:
    """Calls a policy's `choose`: recorded for arrays, and compiled for a device, where it can."""

    def __init__(self, policy: Any) -> None:
        self._policy = policy
        self._recordings: dict[Any, Any] = {}
        self._refused: dict[Any, int] = {}  # the structure's version that could not be recorded
        self._compiled: Any = None
        self.fused_path = ""  # how it last ran together with a task's steps

    @property
    def path(self) -> str:
        if self._compiled is not None:
            return self._compiled.path
        if any(self._recordings.values()):
            return "replayed in NumPy"
        if self._refused:
            return "eager, because it has a layer that NumPy lacks, or reads state that changes"
        return "eager, as it has not run on arrays"

    def __call__(self, acting: ActingState, signature: Any, *inputs: Tree) -> Any:
        """On arrays. Inputs with the same `signature` must have the same shapes and dtypes."""
        recording = self._recordings.get(signature)
        policy, structure = self._policy, self._policy._structure
        if recording and recording.watch.holds_in(structure.stretch):
            return recording.run(*inputs)
        structure.stretch.is_open = False  # a user's modules may run
        structure.refresh()
        if policy.device.type != "cpu":
            results = self._on_device(acting, inputs)
        elif self._refused.get(signature) == structure.version:
            with torch.no_grad():
                results = acting.run(policy.device, policy.choose, *_moved(inputs, policy.device))
        else:
            tensors = _moved(inputs, policy.device)
            with torch.no_grad():
                results, recording = acting.run(policy.device, speed.record, policy.choose, tensors)
            self._recordings[signature] = recording
            if recording:  # the first call too, or a resumed run would round differently
                return recording.run(*inputs)
            self._refused[signature] = structure.version
        return [x if x is None else as_arrays(x) for x in results]

    def on_tensors(self, acting: ActingState, *inputs: Tree) -> Any:
        """The results are on the device of the observations."""
        self._policy._structure.refresh()
        return _moved(self._on_device(acting, inputs), first_leaf(inputs[0]).device)

    @torch.no_grad()
    def _on_device(self, acting: ActingState, inputs: Any) -> Any:
        policy = self._policy
        tensors = _moved(inputs, policy.device)
        # Only in training: other players have other sizes, and too few steps to repay a graph.
        if not policy._compiles or type(acting) is not Progress:
            policy._structure.stretch.is_open = False
            return acting.run(policy.device, policy.choose, *tensors)
        if self._compiled is None:
            around = functools.partial(acting.run, policy.device)
            self._compiled = speed.compiled(functools.partial(_flat, policy), policy.device, around)
            self._compiled.what = "acting"
        given = {name: x for name, x in zip(_INPUTS, tensors, strict=True) if x is not None}
        chosen = unflatten(self._compiled.variant(None, policy._structure, given).items())
        return chosen["action"], chosen.get("output", {}), chosen.get("state")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_recordings": {}, "_compiled": None}  # a copy has its own weights


def _moved(trees: Any, device: torch.device) -> list[Any]:
    move = functools.partial(to_device, device=device)
    return [x if x is None else map_leaves(move, x) for x in trees]


def _flat(policy: Any, given: dict[str, Tree]) -> dict[Any, Tensor]:
    """`choose` in the form of an update: from one dict to a flat one."""
    action, output, state = policy.choose(*[given.get(name) for name in _INPUTS])
    return flatten(
        {"action": action, "output": output} | ({} if state is None else {"state": state})
    )
