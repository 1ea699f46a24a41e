"""Turn-based games: PettingZoo's AEC environments, as worlds in which one player acts at a time."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np

from rlweave.envs.agents.groups import group_rows
from rlweave.envs.agents.manager import AgentManager
from rlweave.envs.agents.waiting import BY_GROUP
from rlweave.envs.agents.world import (
    PRESENT,
    REWARD,
    TERMINATED,
    TRUNCATED,
    SavingWorld,
    World,
    ending_of,
    reward_of,
)
from rlweave.envs.manager import EnvManager, Step
from rlweave.framework.errors import ConfigError
from rlweave.framework.tree import Path, Tree, flatten, unflatten


class TurnWorld(World):
    """A step is one move. Only the player who moves next is present.

    A player is given its reward when its turn comes or its game ends, as by the game's `last()`.
    """

    def __init__(self, env: Any, **options: Any) -> None:
        super().__init__(env, **options)
        self.observation_space.takes_turns = True  # type: ignore[attr-defined]
        if self._has_state and not self._state:
            raise ConfigError("a turn-based game needs a state() for world_state; use ppo without")

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        gym.Env.reset(self, seed=seed)
        self.game.reset(seed=seed)
        self._gives_mask = {}
        start = self._next_turn()
        if not self._present:
            raise ConfigError("the game is over before its first move; deal again in reset")
        return start

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.game.step(self._chosen(action)[self._present[0]])
        shown, info = self._next_turn()
        return shown, float(shown["status"][:, REWARD].sum()), not self._present, False, info

    def _next_turn(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Those who have finished are stepped out of the game on the way."""
        status, obs, infos = np.zeros((len(self._rows), 5), np.float32), {}, {}
        leaving: dict[Any, bool] = {}
        self._present = []
        while self.game.agents and not self._present:
            if (agent := self.game.agent_selection) not in self._rows:
                raise ConfigError(f"{agent} is not one of possible_agents; list it there")
            obs[agent], reward, terminated, truncated, infos[agent] = self.game.last()
            if obs[agent] is None:
                del obs[agent]
            ends = ending_of(agent, terminated, truncated)
            status[self._rows[agent], REWARD] += reward_of(agent, reward)
            if not any(ends):
                self._present = [agent]
            elif agent in leaving:
                raise ConfigError(
                    f"{agent} has finished, and stays in `agents` after step(None); begin the "
                    "game's step by calling _was_dead_step for a player who has finished"
                )
            else:
                status[self._rows[agent], TERMINATED:PRESENT], leaving[agent] = ends, ends[0]
                self.game.step(None)
        return self._shown(obs, infos, status, leaving)


class SavingTurnWorld(SavingWorld, TurnWorld):
    """For a game with `state_dict` and `load_state_dict`."""


class TurnManager(AgentManager):
    """A player's row is `valid` in the step that brings its next turn, or the end of its game.

    It then holds the whole transition from its last turn, with all the reward that came between.
    """

    takes_turns = True

    def __init__(self, worlds: EnvManager, **options: Any) -> None:
        super().__init__(worlds, **options)
        if self._team_reward is not None:
            worlds.close()
            raise ConfigError("team_reward is for agents that act at once; leave it out of a game")
        self._slices = group_rows(self.groups, self.num_envs)
        self._clear()

    def _clear(self) -> None:
        self._is_open = np.zeros(self._shape, bool)  # it has moved, and awaits the result
        self._is_kept = np.zeros(self.num_envs, bool)  # `completed` has seen that move
        self._kept: dict[str, dict[Path, np.ndarray]] = {"step": {}, "completed": {}}

    def _begin(self) -> tuple[Tree, Any]:
        self._clear()
        seen = super()._begin()
        self._open_games(np.ones(self.num_worlds, bool))
        return seen

    def _open_games(self, is_new: np.ndarray) -> None:
        """The first player may have been paid already."""
        self._episodes.returns[is_new] = self._worlds.obs["status"][is_new, :, REWARD]

    def _advance(self, step: Step, action: Tree, mask: Any) -> tuple[Any, np.ndarray, np.ndarray]:
        own, world = self._episodes, step.transition
        status, is_real = world["next_obs"]["status"], world["valid"][:, None]
        terminated, has_turn = status[..., TERMINATED] > 0, (status[..., PRESENT] > 0) & is_real
        moved = own.present & is_real
        is_open = self._is_open | moved
        truncated = (status[..., TRUNCATED] > 0) | (is_open & ~is_real)  # its worker has failed
        has_ended = terminated | truncated
        is_over = (world["terminated"] | world["truncated"])[:, None]
        if (is_lost := is_open & is_over & ~has_ended).any():
            agents = [agent for group in self.groups.values() for agent in group.agents]
            raise ConfigError(
                f"{agents[is_lost.nonzero()[1][0]]} left the game without a last turn, so its "
                "result is lost; keep it in `agents` until it has been stepped with None"
            )
        is_due = is_open & is_real & (has_turn | has_ended)
        reached = self._view(world["next_obs"], "next_obs", has_turn & ~has_ended)
        reward = status[..., REWARD] * is_real
        self._moved = self._rows(moved)
        self._is_kept &= ~self._moved
        chosen = {"action": action} | ({} if mask is None else {"action_mask": mask})
        fields = self._fields(
            reached, reward * is_due, terminated & is_open, truncated & is_open, is_due
        )
        fields |= self._held("step", chosen)
        self._goes_on = is_open & ~has_ended
        self._is_open = self._goes_on & ~is_due
        self._is_due = is_due
        return fields, reward, (moved | has_turn | has_ended) & is_real

    def _next(self, step: Step) -> None:
        own, shown = self._episodes, self._worlds.obs
        steps = (own.steps + self._is_due) * self._goes_on
        self._admit(shown["status"][..., PRESENT] > 0, self._goes_on)
        own.steps = steps
        self._seen = self._view(shown, "obs", own.present)
        self._open_games(step.transition["terminated"] | step.transition["truncated"])

    def step(self, action: Tree, **keys: Any) -> Step:
        step = super().step(action, **keys)
        step.idle = ~self._moved
        return step

    def restarted(self, step: Step) -> Any:
        return self._rows(~self._goes_on)

    def _of(self, path: Path) -> slice:
        """Which of all rows a field's leaf has."""
        is_own = len(self.groups) > 1 and path[0] in BY_GROUP
        return self._slices[path[1]] if is_own else slice(None)

    def _held(self, name: str, fields: dict[str, Tree]) -> dict[str, Tree]:
        """The fields, with each player's row as it was at its last move."""
        held, kept = {path: np.array(x) for path, x in flatten(fields).items()}, self._kept[name]
        if kept.keys() == held.keys():
            for path, leaf in held.items():
                idle = ~self._moved[self._of(path)]
                leaf[idle] = kept[path][idle]
        else:  # they are another collector's
            self._is_kept[:] = False
        self._kept[name] = {path: leaf.copy() for path, leaf in held.items()}
        return unflatten(held.items())

    def completed(
        self, transition: dict[str, Tree], gammas: Mapping[str, float]
    ) -> dict[str, Tree]:
        names = ("obs", "inference_output", "train_iter")
        held = self._held("completed", {x: transition[x] for x in names if x in transition})
        self._is_kept |= self._moved
        return transition | held | {"valid": transition["valid"] & self._is_kept}

    def packed(self, steps: dict[str, Tree]) -> dict[str, Tree]:
        order = np.argsort(~steps["valid"], axis=0, kind="stable")

        def in_order(path: Path, leaf: np.ndarray) -> np.ndarray:
            return leaf[order[:, self._of(path)], np.arange(leaf.shape[1])]

        return unflatten((path, in_order(path, leaf)) for path, leaf in flatten(steps).items())

    def state_dict(self) -> dict[str, Any]:
        turns = {"is_open": self._is_open, "is_kept": self._is_kept, "kept": self._kept}
        return super().state_dict() | ({"turns": deepcopy(turns)} if self._seen else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if self._seen:
            self._is_open, self._is_kept, self._kept = deepcopy(state["turns"]).values()
