"""Checks on a simulator's tensors: of their form at once, and of their values when read."""

from typing import Any

import torch
from torch import Tensor

from rlweave.envs.spaces import Codec
from rlweave.envs.tensor.episode_log import Check, holds
from rlweave.framework.devices import torch_dtype
from rlweave.framework.errors import EnvError
from rlweave.framework.tree import leaf_at


class TensorChecks:
    """Refuses a wrong kind, shape, dtype or device. Each method gives copies."""

    def __init__(self, name: str, rows: int, device: torch.device) -> None:
        self.name, self.rows, self.device = name, rows, device
        self._pending: list[Check] = []

    def require(self, field: str, truths: Tensor, wrong: str) -> None:
        """Unless they hold in every row, the step will raise when it is read."""
        self._pending.append(holds(field, truths, wrong))

    def take_checks(self) -> list[Check]:
        checks, self._pending = self._pending, []
        return checks

    def numbers(self, field: str, given: Any) -> Tensor:
        """One for each environment, perhaps as a column."""
        is_column = isinstance(given, Tensor) and given.shape == (self.rows, 1)
        return self.tensor(field, given[:, 0] if is_column else given)

    def tensor(self, field: str, given: Any, shape: tuple[int, ...] | None = ()) -> Tensor:
        """`given` itself, once it has a row of this shape, or of any, for each environment."""
        if not isinstance(given, Tensor):
            fix = "give tensors, or leave out vector='tensor'"
            raise self.wrong(field, f"is a {type(given).__name__}, not a tensor; {fix}")
        wanted = (self.rows, *(given.shape[1:] if shape is None else shape))
        if given.shape != wanted:
            need = f"{self.rows:,} environments need {list(wanted)}"
            raise self.wrong(field, f"has shape {list(given.shape)}, but {need}")
        if given.device != self.device:
            raise self.wrong(field, f"is on {given.device}; put it on {self.device}, with the rest")
        return given

    def cast(self, field: str, given: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        given = self.tensor(field, given, shape)
        fix = "give that dtype, or declare the real one in its space"
        if given.is_complex():
            raise self.wrong(field, f"is {given.dtype}, which {dtype} cannot hold; {fix}")
        cast = given.to(dtype, copy=True, memory_format=torch.contiguous_format)
        if not dtype.is_floating_point and torch.promote_types(given.dtype, dtype) != dtype:
            self.require(field, cast == given, f"holds a value that {dtype} cannot; {fix}")
        return cast

    def flags(self, field: str, given: Any) -> Tensor:
        """rsl_rl's wrappers give them as integers or floats."""
        flags = (given := self.numbers(field, given)).to(torch.bool, copy=True)
        if given.dtype is not torch.bool:
            self.require(field, flags == given, "must be True or False (or 1 or 0)")
        return flags

    def leaves(self, field: str, codec: Codec, given: Any) -> list[Tensor]:
        """The leaves of a batch of observations, in the tree's dtypes."""
        leaves = []
        for leaf in codec.leaves:
            name = field + leaf.name.removeprefix("obs")
            part = self.part(name, given, leaf.keys)
            leaves.append(self.cast(name, part, leaf.shape, torch_dtype(leaf.dtype)))
        return leaves

    def part(self, field: str, given: Any, keys: tuple[Any, ...]) -> Any:
        try:
            return leaf_at(given, keys)
        except (LookupError, TypeError) as error:
            raise self.wrong(field, "is missing, though its space has it") from error

    def wrong(self, field: str, what: str) -> EnvError:
        return EnvError(f"{field} of {self.name} {what}")
