"""Gives any policy a memory, with no change to its `choose` or its `update`.

Both reach their observations through `prepare` and the encoders. So those are handed a `History`.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rlweave.framework.errors import ConfigError
from rlweave.framework.tree import Tree, map_leaves
from rlweave.policies.nn.cells import GRU, LSTM, checked_cell
from rlweave.policies.nn.history import History, Recurrent
from rlweave.policies.nn.moments import Normalizer
from rlweave.policies.nn.networks import copied

# In an n-step target these come from its last step.
_FROM_THE_LAST = ("next_obs", "next_action_mask", "terminated", "truncated")
_ABOUT_SEQUENCES = ("learned", "ahead", "valid")
_WINDOW = "window"


class Memory:
    """What a policy was asked to remember with. Its state is the cell's, then the last step's.

    Attributes:
        last_size: The width of the last action and reward, as far as they are shown.
        cell_size: That of the cell's state, or 0 until an acting one is made.
    """

    def __init__(self, options: Any, own: Any, layout: Any, prepare: Any) -> None:
        sizes = {name: getattr(options, name, None) for name in ("lstm_size", "gru_size")}
        if len(asked := [*filter(sizes.get, sizes), *["memory"] * (own is not None)]) > 1:
            raise ConfigError(f"{' and '.join(asked)} each give a memory; keep one")
        self._own, self._sizes, self._layout, self.is_asked = own, sizes, layout, bool(asked)
        self.shows_action = getattr(options, "last_action", False)
        self.shows_reward = getattr(options, "last_reward", False)
        if not asked and (self.shows_action or self.shows_reward):
            raise ConfigError("last_action and last_reward are for a memory; give lstm_size too")
        self.last_size = self.shows_action * (layout.choices * layout.widest + layout.reals)
        self.last_size += self.shows_reward
        self.cell_size, self.is_in_encoders, self._cells = 0, False, 0
        if self.shows_reward and options.normalize_observations:
            prepare.last_reward = Normalizer((1,))

    def cell(self, width: int, lstm_size: int | None = None) -> tuple[Any, int]:
        """A new one for features of this width, and the width of its output."""
        inputs, own, self._cells = width + self.last_size, self._own, self._cells + 1
        if own is not None:  # each network has a memory of its own
            is_taken = isinstance(own, nn.Module) and self._cells > 1
            return checked_cell(copied(own) if is_taken else own, inputs)
        if size := self._sizes["gru_size"]:
            return GRU(inputs, size), size
        size = lstm_size or self._sizes["lstm_size"]
        return (LSTM(inputs, size), size) if size else (None, 0)

    def around(self, encoder: nn.Module, width: int) -> tuple[nn.Module, int]:
        """The encoder with a memory. The first is the one that acts."""
        cell, outputs = self.cell(width)
        if acts := not self.cell_size:
            self.cell_size, self.is_in_encoders = cell.state_size, True
        return Recurrent(encoder, cell, self.last_size, acts=acts), width + outputs

    def last_step(self, action: Tree, reward: Tensor) -> Tensor | None:
        """What is shown of these actions and rewards, [rows, last_size]."""
        parts = [self._layout.features_of(action)] if self.shows_action else []
        parts += [reward.reshape(-1, 1).float()] * self.shows_reward
        return torch.cat(parts, 1) if parts else None

    def history(self, obs: Tree, state: Tensor) -> History:
        """For a single step."""
        if not self.last_size:
            return History(obs, None, state, None, [])
        return History(obs, state[:, self.cell_size :], state[:, : self.cell_size], None, [])

    def state_after(self, cell_state: Tensor, action: Tree, reward: Tensor | None = None) -> Tensor:
        """Without a `reward`, it is taken for 0 until the policy is told of the real one."""
        if not self.last_size:
            return cell_state
        last: Any = self.last_step(action, cell_state[:, 0] * 0 if reward is None else reward)
        return torch.cat([cell_state, last], 1)


def remembering(choose: Callable[..., Any]) -> Callable[..., Any]:
    """`choose`, for a policy whose memory may be inside its encoders."""

    @functools.wraps(choose)
    def with_memory(self: Any, obs: Any, noise: Any, mask: Any, state: Any) -> Any:
        memory = self._memory
        if not memory.is_in_encoders or isinstance(obs, History):
            return choose(self, obs, noise, mask, state)
        history = memory.history(obs, state)
        action, output, _ = choose(self, history, noise, mask, None)
        if not history.found:
            raise ConfigError(
                f"{type(self).__name__} acts without its memory; make the actor's encoder first, "
                "and give it the prepared observations"
            )
        return action, {**output, "state": state}, memory.state_after(history.found[-1], action)

    return with_memory


def as_rows(learner: Any, batch: dict[str, Any]) -> dict[str, Any]:
    """Sequences as the flat transitions that are learned from, and the `window` behind them."""
    learned, ahead = batch["learned"], batch.get("ahead")
    which = torch.arange(len(learned), device=learned.device)[:, None]
    ends = learned if ahead is None else ahead.amax(2)

    def at(times: Tensor, x: Tensor) -> Tensor:
        return (x[which, times] if x.dim() > 1 else x[:, None].expand_as(times)).flatten(0, 1)

    rows = {
        name: map_leaves(functools.partial(at, ends if name in _FROM_THE_LAST else learned), field)
        for name, field in batch.items()
        if name not in _ABOUT_SEQUENCES
    }
    if ahead is not None:
        rewards = batch["reward"][which[:, :, None], ahead] * (ahead >= 0)
        rows |= {"reward": rewards.flatten(0, 1), "steps": (ends - learned + 1).flatten()}
    memory = getattr(learner, "_memory", None)
    if memory and memory.cell_size:
        rows[_WINDOW] = _window(memory, batch) | {"times": learned, "next_times": ends + 1}
    return rows


def _window(memory: Memory, batch: dict[str, Any]) -> dict[str, Tree]:
    """One step longer than the sequences, so that it has each next observation too."""

    def joined(first: Tensor, later: Tensor) -> Tensor:
        return torch.cat([first[:, :1], later], 1).flatten(0, 1)

    window = {"obs": map_leaves(joined, batch["obs"], batch["next_obs"])}
    stored = batch.get("inference_output", {}).get("state")  # a dataset has none
    if stored is not None:
        window["state"] = stored[:, 0, : memory.cell_size].contiguous()
    if memory.last_size:
        action = map_leaves(lambda x: x.flatten(0, 1), batch["action"])
        reward = batch.get("seen_reward", batch["reward"])
        later: Any = memory.last_step(action, reward)
        later = later.unflatten(0, reward.shape)
        first = torch.zeros_like(later) if stored is None else stored[..., memory.cell_size :]
        window["last"] = joined(first, later)
    return window


def with_histories(batch: dict[str, Any]) -> dict[str, Any]:
    """What `update` is given. A compiled graph takes only tensors, so this runs inside it."""
    if _WINDOW not in batch:
        return batch
    window = batch[_WINDOW]
    seen = window["obs"], window.get("last"), window.get("state")
    rows = {name: field for name, field in batch.items() if name != _WINDOW}
    rows["obs"] = History(*seen, window["times"])
    rows["next_obs"] = History(*seen, window["next_times"])
    return rows


def by_sequence(output: dict[str, Tensor], sequences: int) -> dict[str, Tensor]:
    """A sequence's priority leans to its largest error (Kapturowski et al., ICLR 2019)."""
    if "priority" not in (output or {}):
        return output
    errors = output["priority"].view(sequences, -1)
    return output | {"priority": 0.9 * errors.amax(1) + 0.1 * errors.mean(1)}
