"""What a policy needs in order to act: generators, a recurrent state, and a fast way to run."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlweave.framework.batch import as_arrays
from rlweave.framework.errors import ConfigError
from rlweave.framework.tree import Tree, map_leaves
from rlweave.policies.core import speed


class Player:
    """Training, evaluation and `act` each have their own, so none disturbs another."""

    def __init__(self, seed: int, stream: int) -> None:
        self.rng = np.random.default_rng([seed, stream])
        # What torch's global generator is set to while our layers run, as dropout draws on it.
        (layer_seed,) = np.random.SeedSequence([seed, stream, 1]).generate_state(1).tolist()
        self.layer_rng = torch.Generator().manual_seed(layer_seed).get_state()
        self.state: np.ndarray | None = None  # [env, state_size]
        self._manager: int | None = None  # the id of the one whose episodes `state` is of

    def run(self, device: torch.device, function: Callable[..., Any], *inputs: Any) -> Any:
        """Call the function with this player's random state in place of torch's global one."""
        generator = torch.default_generator
        outside = generator.get_state()
        generator.set_state(self.layer_rng)
        try:
            if device.type == "cpu":
                return function(*inputs)
            with torch.random.fork_rng([device], device_type=device.type):
                # Seeded from the CPU's generator, so that one stored state serves any device.
                seeded = torch.Generator(device).manual_seed(int(torch.randint(2**62, ())))
                torch.get_device_module(device).set_rng_state(seeded.get_state(), device)
                return function(*inputs)
        finally:
            self.layer_rng = generator.get_state()
            generator.set_state(outside)

    def bind_env(self, manager: object, *, is_new: bool) -> None:
        if not is_new and self._manager not in (None, id(manager)):
            raise ConfigError(
                "this recurrent policy has since collected from other environments, and has lost "
                "its memory of these; collect from one environment manager at a time"
            )
        self._manager = id(manager)

    def state_for(self, rows: int, size: int) -> np.ndarray:
        if self.state is None:
            return np.zeros((rows, size), np.float32)
        if len(self.state) != rows:
            raise ConfigError(
                f"this recurrent policy is part-way through {len(self.state)} episodes and was "
                f"given {rows} observations; collect from one environment manager at a time"
            )
        return self.state

    def clear(self, finished: np.ndarray) -> None:
        if self.state is not None:
            self.state = None if finished.all() else self.state * ~finished[:, None]


class Progress(Player):
    """The training player, with the policy's counters. Not a Module: those are slow to touch."""

    updates = 0
    refreshed_at = -1  # the value of `updates` when the normaliser last changed
    most_rows = 0  # of any weighted batch so far

    def state_dict(self) -> dict[str, Any]:
        """What `SavedProgress` leaves out."""
        return {"layer_rng": self.layer_rng, "most_rows": self.most_rows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.layer_rng, self.most_rows = state["layer_rng"].cpu(), state["most_rows"]


class SavedProgress(nn.Module):
    """Puts a `Progress` into the policy's `state_dict`, as one tensor."""

    def __init__(self, player: Progress) -> None:
        super().__init__()
        self.player = player

    def get_extra_state(self) -> Tensor:
        rng: Any = self.player.rng.bit_generator.state
        wide = b"".join(rng["state"][word].to_bytes(16, "little") for word in ("state", "inc"))
        state = np.zeros((0, 0), np.float32) if self.player.state is None else self.player.state
        counters = self.player.updates, self.player.refreshed_at
        counts = [*counters, rng["has_uint32"], rng["uinteger"], len(state)]
        parts = counts, np.frombuffer(wide, "<i8"), state.ravel().view(np.int32)
        return torch.from_numpy(np.concatenate(parts, dtype=np.int64))

    def set_extra_state(self, state: Tensor) -> None:
        counts, wide, bits = np.split(state.numpy(force=True), [5, 9])
        self.player.updates, self.player.refreshed_at, has_uint32, uinteger, rows = counts.tolist()
        words = [int.from_bytes(w.astype("<i8").tobytes(), "little") for w in np.split(wide, 2)]
        self.player.rng.bit_generator.state = {
            "bit_generator": "PCG64",
            "state": {"state": words[0], "inc": words[1]},
            "has_uint32": has_uint32,
            "uinteger": uinteger,
        }
        recurrent = bits.astype(np.int32).view(np.float32)
        self.player.state = recurrent.reshape(rows, -1) if rows else None


class Chooser:
    """Calls a policy's `choose` on trees of arrays, through its recorded form where it has one."""

    def __init__(self, policy: Any) -> None:
        self._policy = policy
        self._recordings: dict[Any, Any] = {}
        self._refused: dict[Any, int] = {}  # the structure's version that could not be recorded

    def __call__(self, player: Player, signature: Any, *inputs: Tree) -> Any:
        """Inputs with the same `signature` must have the same shapes and dtypes."""
        recording = self._recordings.get(signature)
        if recording and recording.is_current():
            return recording.run(*inputs)
        policy, structure = self._policy, self._policy._structure
        structure.refresh()
        tensors = [x if x is None else map_leaves(self._tensor, x) for x in inputs]
        with torch.no_grad():
            if policy.device.type != "cpu" or self._refused.get(signature) == structure.version:
                results = player.run(policy.device, policy.choose, *tensors)
            else:
                results, recording = player.run(policy.device, speed.record, policy.choose, tensors)
                self._recordings[signature] = recording
                if recording:  # the first call too, or a resumed run would round differently
                    return recording.run(*inputs)
                self._refused[signature] = structure.version
        return [x if x is None else as_arrays(x) for x in results]

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._policy.device)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_recordings": {}}  # a copy records over its own weights
