"""A base for what must hold wherever a policy acts, such as a shield or an action decoder."""

from typing import Any

from torch import nn

# What middleware look for on a policy. A wrapper has each of them if its inner policy does.
_PASSED_ON = frozenset(
    {"collect", "act", "learn", "reads", "values", "q_values", "gamma"}
    | {"reset", "observe", "evaluating", "observation_space", "action_space"}
)


class PolicyWrapper(nn.Module):
    """Passes everything on to `inner`. Override `collect` and `act` to change the actions.

    Its `state_dict` holds the inner policy's and its own modules'. It loads with
    `load_policy(folder, into=wrapper)`.
    """

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner: Any = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name) if name in _PASSED_ON else super().__getattr__(name)
