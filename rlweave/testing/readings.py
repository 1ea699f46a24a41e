"""Asks a policy for its values and actions on a probe, and compares them with the answers."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch

from rlweave.framework.batch import as_arrays, as_dict
from rlweave.framework.tree import map_leaves
from rlweave.testing.probes import Probe

_ACTION_TOLERANCE = 0.25  # an entropy bonus pulls a Box action towards the middle


class Reading(NamedTuple):
    what: str
    expected: np.ndarray  # for each cue
    seen: np.ndarray
    tolerance: float

    @property
    def is_right(self) -> bool:
        return bool((np.abs(self.seen - self.expected) <= self.tolerance).all())

    def __str__(self) -> str:
        expected, seen = (", ".join(f"{x:.3g}" for x in xs) for xs in (self.expected, self.seen))
        return f"expected {self.what} {expected}, saw {seen}"


def read_actions(policy: Any, probe: Probe) -> Reading:
    """The deterministic action in the last step of each cue's episode."""
    _, action, _ = _play(policy, probe, probe.length)
    expected = np.array([probe.best_action(cue) for cue in probe.cues])
    return Reading("action", expected, as_arrays(action).ravel(), _ACTION_TOLERANCE)


def read_values(policy: Any, probe: Probe, gamma: float, tolerance: float) -> Reading:
    """The value of each cue's first observation."""
    seen = first_values(policy, probe)
    assert seen is not None
    expected = np.array([probe.value(cue, gamma) for cue in probe.cues])
    if probe.length > 1 and len(probe.cues) > 1:
        # A soft value holds the entropy bonus of later steps, which is the same for every cue.
        seen = seen - seen.mean() + expected.mean()
    return Reading("value", expected, seen, tolerance)


@torch.no_grad()
def first_values(policy: Any, probe: Probe) -> np.ndarray | None:
    """From `values`, or else from `q_values` at the policy's action. `None` if it has neither."""
    obs, action, output = _play(policy, probe, 1)
    rows = len(obs)
    if hasattr(policy, "values"):
        ended = torch.ones(rows, dtype=torch.bool)
        data = {"obs": obs, "action": action, "reward": torch.zeros(rows), "next_obs": obs}
        data |= {"terminated": ended, "truncated": ~ended, "valid": ended}
        data |= {} if output is None else {"inference_output": as_dict(output)}
        # As an estimator gives them: [time, env].
        if (values := policy.values(map_leaves(lambda x: x[None], data))) is not None:
            return as_arrays(values[0]).reshape(rows)
    if not hasattr(policy, "q_values"):
        return None
    obs, action = (
        torch.as_tensor(x, device=getattr(policy, "device", "cpu")) for x in (obs, action)
    )
    if probe.actions == "box":
        return as_arrays(policy.q_values(obs, action)).reshape(-1, rows).mean(0)
    return as_arrays(policy.q_values(obs).gather(1, action.long().view(rows, 1))).ravel()


def _play(policy: Any, probe: Probe, steps: int) -> tuple[Any, Any, Any]:
    """The last observation, action and inference output, with a row for each cue."""
    with policy.evaluating(0) if hasattr(policy, "evaluating") else nullcontext():
        if hasattr(policy, "reset"):
            policy.reset(np.ones(len(probe.cues), bool))
        for step in range(steps):
            obs = torch.from_numpy(np.stack([probe.observation(cue, step) for cue in probe.cues]))
            action, output = policy.collect(obs, deterministic=True)
    return obs, action, output
