"""The manager of a batched simulator. A step reads nothing back from the device."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlweave.envs.errors import close_env
from rlweave.envs.info import NAMES
from rlweave.envs.manager import EnvManager, Step
from rlweave.envs.parameters import changed, checked_parameters
from rlweave.envs.tensor.actions import Actions
from rlweave.envs.tensor.conventions import curriculum_paused, has_finite_horizon
from rlweave.envs.tensor.episode_log import EpisodeLog, Report, finite
from rlweave.envs.tensor.info import OwnFigures, column, entries, where_rows
from rlweave.envs.tensor.pure import PureSimulator
from rlweave.envs.tensor.pure_step import PureStep
from rlweave.envs.tensor.simulator import Simulator
from rlweave.envs.tensor.transitions import TransitionBuilder, View
from rlweave.framework.batch import as_batch
from rlweave.framework.devices import to_device
from rlweave.framework.errors import ConfigError, RlweaveWarning, StateError, suggest
from rlweave.framework.tree import Tree, map_leaves

_ENDLESS = 30_000  # steps, after which an episode is not waited for


class TensorManager(EnvManager):
    """Its `Step` holds tensors, and no finished episodes: `report` gives those, and any fault."""

    def __init__(self, simulator: Simulator, *, seed: int, mask_key: str | None) -> None:
        self.simulator, self.seed, self.device = simulator, seed, simulator.device
        self.num_envs, self.step_limit = simulator.num_envs, simulator.step_limit
        self.observation_space = simulator.observations.space
        self.action_space = simulator.actions.space
        self._actions = Actions(simulator.actions, simulator.checks)
        self._transitions = TransitionBuilder(simulator, self._actions, mask_key)
        self._episodes = EpisodeLog(simulator.name, self.num_envs)
        self._own_figures, self._is_scoring = OwnFigures(self.device), False
        self._rng = np.random.default_rng([seed, 1])
        self._view: View | None = None
        self._episode_step = torch.zeros(self.num_envs, dtype=torch.int64, device=self.device)
        self._steps_taken = self._ids_used = 0
        self._info_shapes: dict[str, tuple[int, ...]] = {}
        self._info_names: set[str] = set()
        self._configured: dict[str, tuple[Any, ...]] = {}
        self._parameters: dict[str, Any] = {}
        self._originals: dict[str, Any] = {}  # what the simulator had in their place
        self._is_new = True
        self.pure_step = PureStep(simulator, self._actions.limits)

    @property
    def steps_taken(self) -> int:
        return self._steps_taken

    @property
    def obs(self) -> Tree:
        return as_batch(self.simulator.observations.to_tree(self._current().obs))

    @property
    def action_mask(self) -> Tensor | None:
        return self._current().mask

    def _current(self) -> View:
        if self._view is None:
            self.reset(episode=self._ids_used)
        assert self._view is not None
        return self._view

    def reset(self, *, episode: int = 0) -> None:
        self._require_open()
        self._drop_episodes()
        seed = int(np.random.SeedSequence([self.seed, episode]).generate_state(1)[0] >> 1)
        simulator = self.simulator
        obs, info = simulator.reset(seed)
        self._view = self._transitions.first_view(obs, info)
        self._own_figures.read(info)  # they are of episodes that were dropped
        self.has_new_episodes = simulator.can_reset or self._is_new  # if not, the old ones go on
        if self.has_new_episodes:
            self._episode_step, self._is_new = torch.zeros_like(self._episode_step), False
            self._episodes.clear()
            is_whole = self._is_scoring or has_finite_horizon(simulator.base)
            ages = simulator.set_ages(None if is_whole else np.random.default_rng(seed))
            self._episodes.is_cut[:] = ages is not None and ages.numpy(force=True) > 0
        # The seed is part of the id, so that two managers can fill one buffer.
        first = (self.seed % 2**23 << 40) + self._ids_used
        self._episode_id = torch.arange(first, first + self.num_envs, device=self.device)
        self._ids_used += self.num_envs

    def _drop_episodes(self) -> None:
        self._view, self._steps_taken = None, 0

    def forget(self) -> None:
        self._drop_episodes()
        self._ids_used = 0

    def random_action(self) -> Tree:
        return self._actions.sample(self._rng, self.action_mask)

    def step(
        self, action: Tree, *, info_keys: Sequence[str] = (), raw_keys: Sequence[str] = ()
    ) -> Step:
        self._require_open()
        before, simulator = self._current(), self.simulator
        leaves, action_checks = self._actions.legal(action)
        self._view = None  # after a failure, the next use resets
        outcome = simulator.step(self._actions.for_simulator(leaves))
        ended = outcome.terminated | outcome.truncated
        reached, current, valid = self._transitions.advance(before, outcome, ended)
        transition = {
            "action": simulator.actions.to_tree(leaves),
            "next_obs": simulator.observations.to_tree(reached.obs),
            "reward": outcome.reward,
            "terminated": outcome.terminated,
            "truncated": outcome.truncated,
            "valid": valid,
            "episode_id": self._episode_id,
            "episode_step": self._episode_step,
        }
        if before.mask is not None:
            transition["action_mask"], transition["next_action_mask"] = before.mask, reached.mask
        figures, of_episodes = self._own_figures.read(outcome.info)
        if info_keys or raw_keys:
            found = dict(entries(outcome.info))
            figures |= self._info_figures(found, raw_keys, ended)
            transition |= {"info": self._info(found, info_keys, ended)} if info_keys else {}
        checks = [*simulator.checks.take_checks(), *self._transitions.checks("obs", before)]
        checks += action_checks
        checks += [*self._transitions.checks("next_obs", reached), finite("reward", outcome.reward)]
        ends = torch.where(outcome.terminated, 1.0, 2.0 * ended)
        self._episodes.add(checks, outcome.reward, ends, figures, of_episodes, self._steps_taken)
        self._episode_id = self._episode_id.add(ended, alpha=self.num_envs)
        self._episode_step = (self._episode_step + 1).masked_fill_(ended, 0)
        self._view, self._steps_taken = current, self._steps_taken + self.num_envs
        self._ids_used += self.num_envs  # the most that this step could have taken
        return Step(transition, self.num_envs)

    def filled(self, value: int) -> Tensor:
        return torch.full((self.num_envs,), value, device=self.device)

    def restarted(self, step: Step) -> Tensor:
        return step.transition["terminated"] | step.transition["truncated"]

    def _info(self, found: dict[str, Any], keys: Sequence[str], ended: Tensor) -> Tree:
        columns = {}
        for key in keys:
            values = column(found, key, ended, self.simulator.checks)
            if values is None:
                shape = self._info_shapes.get(key, (self.num_envs,))
                values = torch.full(shape, torch.nan, device=self.device)
            columns[key], self._info_shapes[key] = values, tuple(values.shape)
        return columns

    def _info_figures(self, found: dict[str, Any], keys: Sequence[str], ended: Tensor) -> Tree:
        names = {name.removeprefix("final_info.") for name in found}
        names = {name for name in names if not name.rpartition(".")[2].startswith("_")}
        self._info_names |= names if NAMES in keys else set()
        figures = {}
        for name in (x for x in names if any(f"{x}.".startswith(f"{key}.") for key in keys)):
            if (values := column(found, name, ended, self.simulator.checks)) is not None:
                figures[f"info/{name}"] = values
                figures[f"final_info/{name}"] = where_rows(ended, values, torch.nan)
        return figures

    def report(self) -> Report:
        """The episodes and figures since the last call, in one host read. It raises any fault."""
        report = self._episodes.report()
        report.info_names, self._info_names = self._info_names, set()
        return report

    # Several steps at once

    @property
    def is_pure(self) -> bool:  # type: ignore[override]
        """A graph would be compiled again for each value that a curriculum sets."""
        is_own = getattr(self.simulator.given.step, "__func__", None) is PureSimulator.step
        is_own = is_own and isinstance(self.simulator.given, PureSimulator)
        return is_own and not self._parameters and self.action_mask is None

    def begin_steps(self, steps: int) -> tuple[Tree, Tensor]:
        """What carries over from one `pure_step` to the next, and the noise for each."""
        self._require_open()
        task, obs = self.simulator.given, self._current().obs
        self._view = None  # after a failure, the next use resets
        obs = self.simulator.observations.to_tree(obs)
        return {"obs": obs, "task": task.states, "age": task.ages}, task.draw_noise(steps)

    def finish_steps(self, carry: Tree, rows: dict[str, Tree]) -> dict[str, Tree]:
        """Check and count the rows [time, env] as `step` would. Gives the fields that it adds."""
        simulator, shape, envs = self.simulator, rows["reward"].shape, self.num_envs
        flat, codec = map_leaves(lambda x: x.flatten(0, 1), rows), simulator.observations
        simulator.checks.rows = shape.numel()
        try:
            leaves, action_checks = self._actions.legal(flat["action"])
            reached = simulator.checks.leaves(
                "obs", codec, codec.nest(codec.from_tree(flat["next_obs"]))
            )
        finally:
            simulator.checks.rows = envs
        before = View(codec.from_tree(flat["obs"]), None)
        checks = simulator.checks.take_checks()  # those of a reset have one step's rows
        checks = [
            x._replace(values=x.values.repeat(shape.numel() // len(x.values))) for x in checks
        ]
        checks += [*self._transitions.checks("obs", before), *action_checks]
        checks += self._transitions.checks("next_obs", View(reached, None))
        checks.append(finite("reward", flat["reward"]))
        ended = rows["terminated"] | rows["truncated"]
        ends = torch.where(flat["terminated"], 1.0, 2.0 * ended.flatten())
        self._episodes.add(checks, flat["reward"], ends, {}, set(), self._steps_taken)
        times = torch.arange(len(ended) + 1, device=self.device)[:, None]
        begins = torch.where(ended, times[1:], -self._episode_step)
        steps = times - torch.cat([-self._episode_step[None], begins]).cummax(0).values
        ids = torch.cat([self._episode_id[None], ended * envs]).cumsum(0)
        self._episode_id, self._episode_step = ids[-1].clone(), steps[-1].clone()
        simulator.given.states, simulator.given.ages = carry["task"], carry["age"]
        self._view = View(codec.from_tree(carry["obs"]), None)
        self._steps_taken += shape.numel()
        self._ids_used += shape.numel()
        return {
            "action": simulator.actions.to_tree([x.unflatten(0, shape) for x in leaves]),
            "next_obs": codec.to_tree([x.unflatten(0, shape) for x in reached]),
            "valid": torch.ones_like(ended),
            "episode_id": ids[:-1],
            "episode_step": steps[:-1],
        }

    # Evaluating

    @contextmanager
    def scoring(self) -> Iterator[None]:
        before, self._is_scoring = self._is_scoring, True
        try:
            yield
        finally:
            self._is_scoring = before

    @property
    def may_be_borrowed(self) -> bool:
        """Not if that would cut short the first episodes, as training would then see no others."""
        longest = 2 * self.step_limit if self.step_limit else _ENDLESS  # the first may not be whole
        has_waited = self._steps_taken >= longest * self.num_envs
        return self.simulator.is_saved or has_waited or bool(self._episodes.has_finished.all())

    @contextmanager
    def borrowed_for_evaluation(self, seed: int) -> Iterator[None]:
        """For an evaluation, which plays the task as it was built, with no curriculum.

        After it the episodes go on, if they can be saved, or else start afresh.
        """
        state = deepcopy(self.state_dict())
        with curriculum_paused(self.simulator.base):
            self.forget()
            for name, value in self._originals.items():  # they need not be plain data
                setattr(self._owner(name), name, deepcopy(value))
            self._parameters = {}
            self.seed = seed
            try:
                yield
            finally:
                is_saved = self.simulator.is_saved
                self.load_state_dict(state if is_saved else state | {"running": None})
                self._episodes.has_finished[:] = False
            self._current()
            self._episodes.is_foreign[:] = not (is_saved or self.has_new_episodes)

    # Changing

    def _owner(self, name: str) -> Any:
        self._require_open()
        layers = self.simulator.given, self.simulator.base
        # A wrapper may pass on a read, and would keep a write to itself.
        own = [x for x in layers if name in getattr(x, "__dict__", ()) or hasattr(type(x), name)]
        for layer in own or [x for x in layers[::-1] if hasattr(x, name)]:
            return layer
        names = [each for each in dir(self.simulator.base) if not each.startswith("_")]
        raise ConfigError(f"{self.simulator.name} has no {name!r}; {suggest(name, names)}")

    def call(self, name: str, *arguments: Any) -> list[Any]:
        """The one simulator's attribute, or its method's result, in a list."""
        value = getattr(self._owner(name), name)
        return [self.simulator.run(value, *arguments) if callable(value) else value]

    def configure(self, method: str, *arguments: Any) -> None:
        if method.startswith("__"):  # a checkpoint names these too, and must reach no internals
            raise ConfigError(f"{method} cannot configure an environment; give it a plain method")
        self._drop_episodes()
        self.call(method, *arguments)
        self._configured.pop(method, None)  # so that they are repeated in this order
        self._configured[method] = deepcopy(arguments)

    def set_parameters(self, /, **values: Any) -> None:
        values = changed(self._parameters, checked_parameters(values))
        owners = {name: self._owner(name) for name in values}
        for name in (name for name in values if callable(getattr(owners[name], name))):
            raise ConfigError(f"{name} is a method, not a parameter; use a property that calls it")
        for name, value in values.items():
            self._originals.setdefault(name, deepcopy(getattr(owners[name], name)))
            setattr(owners[name], name, deepcopy(value))
        self._parameters = self._parameters | values

    # Saving

    def state_dict(self) -> dict[str, Any]:
        state = {"num_envs": self.num_envs, "seed": self.seed, "ids_used": self._ids_used}
        state |= {"rng": self._rng.bit_generator.state, "parameters": self._parameters}  # type: ignore[dict-item]
        running = None if self._view is None else self._running(self._view)
        return {**state, "configured": dict(self._configured), "running": running}

    def _running(self, view: View) -> dict[str, Any]:
        self._require_open()
        self._episodes.read()
        if not self.simulator.is_saved:
            return {}
        return {
            "obs": view.obs,
            "mask": view.mask,
            "episode_id": self._episode_id,
            "episode_step": self._episode_step,
            "returns": self._episodes.returns.copy(),
            "is_cut": self._episodes.is_cut.copy(),
            "global_streams": self.simulator.random.save(0),
            "steps_taken": self._steps_taken,
            "info_shapes": dict(self._info_shapes),
            "random_state": self.simulator.random_state,
            "simulator": self.simulator.run(self.simulator.given.state_dict),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["num_envs"] != self.num_envs:
            raise StateError(f"it had {state['num_envs']} environments, not {self.num_envs}")
        self._drop_episodes()
        for method, arguments in state["configured"].items():
            self.configure(method, *arguments)
        self.set_parameters(**state["parameters"])
        self.seed, self._ids_used = state["seed"], state["ids_used"]
        self._rng.bit_generator.state = state["rng"]
        if state["running"] and self.simulator.is_saved:
            self._restore(deepcopy(state["running"]))
        elif state["running"] is not None:
            warnings.warn(
                f"this resume is not exact, and starts new episodes: {self.simulator.name} cannot "
                "be saved. Give it state_dict and load_state_dict",
                RlweaveWarning,
                stacklevel=2,
            )

    def _restore(self, running: dict[str, Any]) -> None:
        simulator, mask = self.simulator, running["mask"]
        if not simulator.has_begun:  # it may make its buffers only then
            simulator.reset(0)
        simulator.run(simulator.given.load_state_dict, running["simulator"])
        simulator.random_state, self._is_new = running["random_state"], False
        simulator.random.load(0, running.get("global_streams"))
        obs = [to_device(leaf, self.device) for leaf in running["obs"]]
        self._view = View(obs, None if mask is None else to_device(mask, self.device))
        self._episode_id = to_device(running["episode_id"], self.device)
        self._episode_step = to_device(running["episode_step"], self.device)
        self._steps_taken, self._info_shapes = running["steps_taken"], running["info_shapes"]
        self._episodes.clear()
        self._episodes.returns[:] = running["returns"]
        self._episodes.is_cut[:] = running.get("is_cut", False)
        self._episodes.lengths[:] = running["episode_step"].numpy(force=True)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            if hasattr(self.simulator.given, "close"):
                close_env(self.simulator.given)
