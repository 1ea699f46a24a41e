"""What a policy needs in order to act: a generator, a recurrent state, and a fast way to run."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlweave.framework.batch import as_arrays
from rlweave.framework.errors import ConfigError
from rlweave.framework.tree import Tree, map_leaves
from rlweave.policies.accel.lowering import Lowered, lower


class Player:
    """Training, evaluation and `act` each have their own, so none disturbs another."""

    def __init__(self, seed: int, stream: int) -> None:
        self.rng = np.random.default_rng([seed, stream])
        self.state: np.ndarray | None = None  # [env, state_size]
        self._manager: int | None = None  # the id of the one whose episodes `state` is of

    def lend_to(self, manager: object, *, is_new: bool) -> None:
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


class ArrayFunction:
    """Calls a torch function on trees of arrays, through its recorded form where it has one."""

    def __init__(
        self,
        function: Callable[..., Any],
        device: torch.device,
        may_lower: Callable[[], bool],
        in_c: bool,
    ) -> None:
        self._function, self._device, self._may_lower = function, device, may_lower
        self._in_c = in_c
        self._lowered: dict[Any, Lowered | None] = {}

    def __call__(self, signature: Any, *inputs: Tree) -> Any:
        """Inputs with the same `signature` must have the same shapes and dtypes."""
        lowered = self._lowered.get(signature)
        if lowered and lowered.is_current():
            return lowered.run(*inputs)
        tensors = [x if x is None else map_leaves(self._tensor, x) for x in inputs]
        if lowered or signature not in self._lowered:
            may = self._device.type == "cpu" and self._may_lower()
            lowered = self._lowered[signature] = (
                lower(self._function, tensors, in_c=self._in_c) if may else None
            )
            if lowered:  # the first call too, or a resumed run would round differently
                return lowered.run(*inputs)
        with torch.no_grad():
            return [x if x is None else as_arrays(x) for x in self._function(*tensors)]

    def in_blocks(self, signature: Any, rows: np.ndarray, size: int) -> np.ndarray:
        """The first result for any number of rows, by a single recording for `size` of them."""
        blocks = np.resize(rows, (-(-len(rows) // size), size, *rows.shape[1:]))  # repeats rows
        signature = signature, blocks.shape[1:], blocks.dtype
        return np.concatenate([self(signature, block)[0] for block in blocks])[: len(rows)]

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lowered": {}}  # a copy records over its own weights
