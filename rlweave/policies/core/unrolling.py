"""Runs a policy and a task's pure step together. Compiled, several steps are one graph."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlweave.framework.devices import to_device
from rlweave.framework.tree import Path, Tree, flatten, map_leaves, unflatten
from rlweave.policies.core import speed
from rlweave.policies.nn.noise import generator_for

# From what carries over, which has `obs`, the action and noise: the next of that, and a transition.
PureStep = Callable[[Tree, Tree, Tensor], tuple[Tree, dict[str, Tree]]]
_MOST_STEPS = 8  # in a graph. More would gain little, and each takes its time to compile.


class Unroller:
    def __init__(self, policy: Any, step: PureStep) -> None:
        self._policy = policy
        self._steps = functools.partial(_steps, policy, step)
        vars(self._steps)["separate_parts"] = functools.partial(_steps, policy), step
        self._compiled: Any = None

    @torch.no_grad()
    def __call__(
        self, carry: Tree, task_noise: Tensor, *, deterministic: bool = False, **exploration: Any
    ) -> tuple[Tree, dict[str, Tree]]:
        """One step for each row of `task_noise`. Gives the last `carry`, and rows [time, env]."""
        policy, (steps, envs) = self._policy, task_noise.shape[:2]
        acting, device = policy._acting["collect"], policy.device
        policy._structure.refresh()
        if deterministic:
            noise = torch.zeros(steps, envs, policy.noise_size, device=device)
        else:
            policy._refresh_normalizers(carry["obs"])
            rng = generator_for(acting.rng, device, envs * policy.noise_size)
            draws = [policy._noise(rng, envs, exploration) for _ in range(steps)]
            stack: Any = torch.stack if isinstance(draws[0], Tensor) else np.stack
            noise = to_device(stack(draws), device)
        given: Any = {"carry": map_leaves(Tensor.contiguous, carry)}
        if policy.state_size:
            given["state"] = to_device(acting.state_for(envs, policy.state_size), device)
        if policy._compiles:
            found = self._run_compiled(acting, given, noise, task_noise)
        else:
            flat = acting.run(device, self._steps, given, noise, task_noise)
            found, policy._choose.fused_path = unflatten(flat.items()), "eager, as compile is off"
        acting.state = found.get("state")
        return found["carry"], found["rows"]

    def _run_compiled(self, acting: Any, given: Tree, noise: Tensor, task_noise: Tensor) -> Tree:
        policy = self._policy
        if self._compiled is None:
            around = functools.partial(acting.run, policy.device)
            self._compiled = speed.compiled(self._steps, policy.device, around)
            self._compiled.what = "collecting"
        size, parts = max(k for k in range(1, _MOST_STEPS + 1) if not len(noise) % k), []
        for inputs in zip(noise.split(size), task_noise.split(size), strict=True):
            parts.append(flat := self._compiled.variant(None, policy._structure, given, *inputs))
            given = unflatten([item for item in flat.items() if item[0][0] != "rows"])
        policy._choose.fused_path = f"{size} steps at a time, {self._compiled.path}"
        paths = [path for path in flat if path[0] == "rows"]
        return given | unflatten((path, torch.cat([x[path] for x in parts])) for path in paths)


def _steps(
    policy: Any, step: PureStep, given: Tree, noise: Tensor, task_noise: Tensor
) -> dict[Path, Tensor]:
    carry, state, rows = given["carry"], given.get("state"), []
    for k in range(len(noise)):
        obs = carry["obs"]
        seen = {key: obs[key] for key in policy.acting_keys} or obs
        action, output, state = policy.choose(seen, noise[k], None, state)
        carry, row = step(carry, action, task_noise[k])
        rows.append({**row, "obs": obs, "action": action, "inference_output": output})
        if state is not None:
            state = state * ~(row["terminated"] | row["truncated"])[:, None]
    # Copies, because a graph's results can be reused only if each has memory of its own.
    last = {"carry": carry} if state is None else {"carry": carry, "state": state}
    last = map_leaves(lambda x: x.clone(memory_format=torch.contiguous_format), last)
    return flatten({**last, "rows": map_leaves(lambda *steps: torch.stack(steps), *rows)})
