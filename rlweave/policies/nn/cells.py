"""Memories. Each has a `state_size`, and maps an input and a state to an output and the next."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from rlweave.framework.errors import ConfigError
from rlweave.policies.nn.networks import require_room_to_train

# For torch's kernels: biases, layers, dropout, training, both directions, batch first.
_ONE_LAYER = True, 1, 0.0, True, False, True


def _may_fuse(cell: nn.Module, x: Tensor) -> bool:
    """torch's kernel for a whole sequence is much quicker, but would pass over hooks and edits."""
    if torch.compiler.is_compiling() or not x.is_cpu:
        return False
    is_plain = type(cell) in (LSTM, GRU) and all(type(x) is nn.Linear for x in cell.children())
    hooks = [table for x in cell.modules() for name, table in vars(x).items() if "hooks" in name]
    return is_plain and not any(hooks)


class LSTM(nn.Module):
    """An LSTM whose state is one tensor, [batch, 2·size], that is cleared between episodes.

    torch's own cannot clear a state inside a sequence.
    """

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        require_room_to_train(4 * size * (inputs + size), {"lstm_size": size})
        self.size, self.state_size = size, 2 * size
        self.from_input = nn.Linear(inputs, 4 * size)
        self.from_hidden = nn.Linear(size, 4 * size, bias=False)
        nn.init.orthogonal_(self.from_input.weight, math.sqrt(4 * size / inputs))
        nn.init.orthogonal_(self.from_hidden.weight)
        nn.init.zeros_(self.from_input.bias)

    def _cell(self, driven: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        gates, n = driven + self.from_hidden(hidden), self.size
        opened = gates[:, : 3 * n].sigmoid()
        cell = opened[:, :n] * cell + opened[:, n : 2 * n] * gates[:, 3 * n :].tanh()
        return opened[:, 2 * n :] * cell.tanh(), cell

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One step: the output and the next state."""
        hidden, cell = self._cell(self.from_input(x), state[:, : self.size], state[:, self.size :])
        return hidden, torch.cat([hidden, cell], 1)

    def unroll(self, x: Tensor, state: Tensor, is_first: Tensor | None = None) -> Tensor:
        """Outputs for [batch, time, inputs]. The state is cleared wherever an episode begins."""
        hidden, cell, outputs = state[:, : self.size], state[:, self.size :], []
        if is_first is None and _may_fuse(self, x):
            own = self.from_input.weight, self.from_hidden.weight, self.from_input.bias
            # Ours forget, admit, emit and propose. torch has each pair the other way round.
            weights = [torch.cat([each.chunk(4)[k] for k in (1, 0, 3, 2)]) for each in own]
            weights.append(torch.zeros_like(own[2]))
            start = [each[None].contiguous() for each in (hidden, cell)]
            return torch.lstm(x, start, weights, *_ONE_LAYER)[0]
        is_first = x.new_zeros(x.shape[:2], dtype=torch.bool) if is_first is None else is_first
        keeps = (~is_first).float().unsqueeze(2).unbind(1)
        for t, driven in enumerate(self.from_input(x).unbind(1)):
            hidden, cell = self._cell(driven, hidden * keeps[t], cell * keeps[t])
            outputs.append(hidden)
        return torch.stack(outputs, 1)


class GRU(nn.Module):
    """A gated recurrent unit (Cho et al., EMNLP 2014), in torch's form. Its output is its state."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        require_room_to_train(3 * size * (inputs + size), {"gru_size": size})
        self.size = self.state_size = size
        self.from_input, self.from_hidden = nn.Linear(inputs, 3 * size), nn.Linear(size, 3 * size)
        nn.init.orthogonal_(self.from_input.weight, math.sqrt(3 * size / inputs))
        nn.init.orthogonal_(self.from_hidden.weight)
        for layer in (self.from_input, self.from_hidden):
            nn.init.zeros_(layer.bias)

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One step: the output and the next state."""
        driven, own, n = self.from_input(x), self.from_hidden(state), self.size
        gates = (driven[:, : 2 * n] + own[:, : 2 * n]).sigmoid()
        new = (driven[:, 2 * n :] + gates[:, :n] * own[:, 2 * n :]).tanh()
        state = new + gates[:, n:] * (state - new)
        return state, state

    def unroll(self, x: Tensor, state: Tensor, is_first: Tensor | None = None) -> Tensor:
        """As `LSTM.unroll`."""
        if is_first is not None or not _may_fuse(self, x):
            return _stepped(self, x, state, is_first)
        layers = self.from_input, self.from_hidden
        weights = [*(each.weight for each in layers), *(each.bias for each in layers)]
        return torch.gru(x, state[None].contiguous(), weights, *_ONE_LAYER)[0]


class _TorchCell(nn.Module):
    """One of torch's own cells, in our form."""

    def __init__(self, cell: nn.RNNCellBase) -> None:
        super().__init__()
        self.cell, self._parts = cell, 1 + isinstance(cell, nn.LSTMCell)
        self.state_size = self._parts * cell.hidden_size

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        if self._parts == 1:
            return (state := self.cell(x, state)), state
        hidden, cell = self.cell(x, state.chunk(2, 1))
        return hidden, torch.cat([hidden, cell], 1)


def checked_cell(given: Any, inputs: int) -> tuple[Any, int]:
    """A user's memory, or the one that their function makes of the width, and its outputs."""
    if isinstance(given, type) and issubclass(given, nn.RNNCellBase):
        raise ConfigError(f"memory needs a width too: lambda n: nn.{given.__name__}(n, 64)")
    cell = given(inputs) if callable(given) and not isinstance(given, nn.Module) else given
    cell = _TorchCell(cell) if isinstance(cell, nn.RNNCellBase) else cell
    wanted = "a module with a state_size, whose forward(x, state) gives an output and a state"
    if not (isinstance(cell, nn.Module) and isinstance(getattr(cell, "state_size", 0.0), int)):
        raise ConfigError(f"memory must be {wanted}, or a cell of torch's, such as nn.GRUCell")
    size: Any = cell.state_size
    try:
        with torch.no_grad():
            output, state = cell.cpu().eval()(torch.zeros(3, inputs), torch.zeros(3, size))
    except (RuntimeError, TypeError, ValueError) as error:
        raise ConfigError(f"memory must be {wanted}, for x [batch, {inputs}]: {error}") from error
    if output.dim() != 2 or state.shape != (3, size):
        raise ConfigError(f"memory must give an output [batch, width] and a state [batch, {size}]")
    return cell, output.shape[1]


def unrolled(cell: Any, x: Tensor, state: Tensor, is_first: Tensor | None = None) -> Tensor:
    """A memory's outputs for [batch, time, inputs], by its own `unroll` if it has one."""
    has_hooks = bool(cell._forward_hooks or cell._forward_pre_hooks) or "forward" in vars(cell)
    if hasattr(cell, "unroll") and not has_hooks:
        return cell.unroll(x, state, is_first)
    return _stepped(cell, x, state, is_first)


def _stepped(cell: Any, x: Tensor, state: Tensor, is_first: Tensor | None) -> Tensor:
    outputs = []
    for t, step in enumerate(x.unbind(1)):
        output, state = cell(step, state if is_first is None else state * ~is_first[:, t, None])
        outputs.append(output)
    return torch.stack(outputs, 1)
