"""One policy for each group of agents, acting as one."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from rlweave.envs.agents.groups import (
    INDEX,
    STATE,
    Group,
    by_group,
    group_rows,
    joined,
    joint_space,
    require_group,
)
from rlweave.envs.fit import require_fitting_spaces
from rlweave.framework.batch import as_arrays, as_batch
from rlweave.framework.edits import Stretch
from rlweave.framework.errors import ConfigError, StateError
from rlweave.framework.state import require_same_names
from rlweave.framework.tree import Tree, is_arrays
from rlweave.policies.core.acting import ActingState
from rlweave.policies.core.fixed import Frozen, Scripted
from rlweave.policies.core.loading import load_into, take_snapshot
from rlweave.policies.core.marks import takes_arrays
from rlweave.policies.core.policy import Policy


class Team:
    """Gives each group of agents its policy, for the collector and the evaluator.

    `team[group]` is that policy, and `policies` has them all. Each learns in its own `for_group`,
    or not at all.

    Args:
        env: A manager of several agents, or its `groups`.
        policies: By group: a policy, a `Frozen` one, or a function from one agent's observation
            to its action. The function may also take `agent`, `action_mask` and a saved `rng`.
    """

    def __init__(self, env: Any, policies: Mapping[str, Any]) -> None:
        self.groups: dict[str, Group] = dict(getattr(env, "groups", env))
        if not self.groups:
            raise ConfigError("a Team is for several agents; give one agent's policy as it is")
        for name in policies:
            require_group(name, self.groups)
        if missing := [name for name in self.groups if name not in policies]:
            raise ConfigError(f"the team needs a policy for {', '.join(missing)} too")
        self.observation_space = joint_space(self.groups, "observation_space")
        self.action_space = joint_space(self.groups, "action_space")
        seed = getattr(env, "seed", 0)
        self.policies = {
            name: _member(name, group, policies[name], _seed_of(seed, k))
            for k, (name, group) in enumerate(self.groups.items())
        }
        self.state_size = sum(getattr(each, "state_size", 0) for each in self.policies.values())
        self.reads_last_step = any(map(_reads_last_step, self.policies.values()))
        self._actors: dict[str, ActingState] = {}  # by agent, for `act`
        _keep_apart([_inner(each) for each in self.policies.values()])

    def __getitem__(self, group: str) -> Any:
        if group not in self.policies:
            raise KeyError(f"there is no group {group!r}; choose from {', '.join(self)}")
        return self.policies[group]

    def __iter__(self) -> Iterator[str]:
        return iter(self.policies)

    def __len__(self) -> int:
        return len(self.policies)

    def begin_stretch(self, stretch: Stretch) -> None:
        for each in map(_inner, self.policies.values()):
            if isinstance(each, Policy):
                each.begin_stretch(stretch)
            else:
                stretch.is_open = False

    def _having(self, method: str) -> Iterator[tuple[str, Any]]:
        return ((k, getattr(x, method)) for k, x in self.policies.items() if hasattr(x, method))

    @takes_arrays
    def collect(self, obs: Any, *, action_mask: Any = None, **keywords: Any) -> tuple[Any, Any]:
        """Each group's actions and output. A keyword like `epsilon` goes to those that take it."""
        is_given_arrays, obs = is_arrays(obs), by_group(self.groups, as_arrays(obs))
        masks = {} if action_mask is None else by_group(self.groups, as_arrays(action_mask))
        actions, outputs, unused = {}, {}, {*keywords} - {"deterministic"}
        for name, policy in self.policies.items():
            own = {key: x for key, x in keywords.items() if _takes(policy, key)}
            unused -= own.keys()
            convert: Any = (lambda x: x) if hasattr(policy.collect, "takes_arrays") else as_batch
            if name in masks:
                own["action_mask"] = convert(masks[name])
            action, output = policy.collect(convert(obs[name]), **own)
            actions[name] = as_arrays(action)
            if output is not None and len(output):
                outputs[name] = as_arrays(output)
        if unused:
            raise ConfigError(f"no policy of the team explores by {min(unused)!r}; remove that")
        chosen = joined(self.groups, actions), joined(self.groups, outputs) or {}
        return chosen if is_given_arrays else (as_batch(chosen[0]), as_batch(chosen[1]))

    def act(
        self,
        observations: Any,
        deterministic: bool = True,
        *,
        infos: Any = None,
        rewards: Any = None,
        **alone: Any,
    ) -> Any:
        """From a PettingZoo environment's observations, by agent, to the actions that it takes.

        Pass its `infos` if they hold action masks. A recurrent policy remembers for each agent;
        call `reset()` when an episode begins, and pass the last `rewards` if it is shown those.

        Where all agents are alike and have no memory, it also acts for one, as a policy does.
        """
        places = {x: (name, k) for name in self for k, x in enumerate(self.groups[name].agents)}
        is_by_agent = isinstance(observations, Mapping)
        is_one = not is_by_agent or (
            observations and places.keys().isdisjoint(map(str, observations))
        )
        name, group = next(iter(self.groups.items()))
        if is_one and len(self) == 1 and not (group.has_index or self.state_size):
            return self[name].act(group.extended(observations, {}), deterministic, **alone)
        if is_one or alone:
            raise ConfigError(
                f"a team acts on a dict of observations by agent ({', '.join(places)}); for one "
                f"agent's, take its group's policy: team[{next(iter(self))!r}].act(obs)"
            )
        actions, numbers = {}, {agent: k for k, agent in enumerate(places)}
        for agent in (agent for agent in observations if str(agent) in places):
            name, index = places[str(agent)]
            policy, group, obs = self[name], self.groups[name], observations[agent]
            mask = _mask_of(policy, group, obs, None if infos is None else infos.get(agent, {}))
            if mask is None or mask.any():  # or it has just left
                with self._acting_as(str(agent), _inner(policy), numbers[str(agent)]):
                    keywords: dict[str, Any] = {} if mask is None else {"action_mask": mask}
                    keywords |= {"index": index} if isinstance(policy, Scripted) else {}
                    if _reads_last_step(policy):
                        keywords["last_reward"] = (rewards or {}).get(agent)
                    obs = group.extended(obs, {INDEX: index})
                    actions[agent] = policy.act(obs, deterministic, **keywords)
        return actions

    @contextmanager
    def _acting_as(self, agent: str, policy: Any, number: int) -> Iterator[None]:
        """Agents that share a policy must not share its memory, or draw the same noise."""
        if not isinstance(policy, Policy):
            yield
            return
        if agent not in self._actors:
            self._actors[agent] = ActingState(_seed_of(policy.seed, number), stream=4)
        before, policy._acting["act"] = policy._acting["act"], self._actors[agent]
        try:
            yield
        finally:
            policy._acting["act"] = before

    def reset(self, finished: Any = None) -> None:
        """Clear the recurrent states of `act`, or of the rows flagged in `finished`."""
        if finished is None:
            for actor in self._actors.values():
                actor.state = None
        rows = group_rows(self.groups, 0 if finished is None else len(finished))
        for name, reset in self._having("reset"):
            reset(None if finished is None else np.asarray(finished)[rows[name]])

    def observe(self, obs: Tree, valid: np.ndarray | None = None) -> None:
        rows = group_rows(self.groups, 0 if valid is None else len(valid))
        for name, observe in self._having("observe"):
            observe(by_group(self.groups, obs)[name], None if valid is None else valid[rows[name]])

    def remember(self, action: Tree, reward: np.ndarray, valid: np.ndarray | None = None) -> None:
        for name, rows in group_rows(self.groups, len(reward)).items():
            if _reads_last_step(self[name]):
                own = by_group(self.groups, action)[name]
                self[name].remember(own, reward[rows], None if valid is None else valid[rows])

    def hold(self, rows: np.ndarray) -> None:
        for name, own in group_rows(self.groups, len(rows)).items():
            if getattr(self[name], "state_size", 0):
                self[name].hold(rows[own])

    def bind_env(self, env: object, *, is_new: bool) -> None:
        for name, bind_env in self._having("bind_env"):
            if getattr(self[name], "state_size", 0):
                bind_env(env, is_new=is_new)

    @contextmanager
    def evaluating(self, seed: int) -> Iterator[None]:
        with ExitStack() as stack:
            for k, (_, evaluating) in enumerate(self._having("evaluating")):
                stack.enter_context(evaluating(_seed_of(seed, k)))
            yield

    def state_dict(self) -> dict[str, Any]:
        return {name: state_dict() for name, state_dict in self._having("state_dict")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        require_same_names("groups", state, dict(self._having("state_dict")))
        for name, load in self._having("load_state_dict"):
            load(state[name])

    def weights(self) -> dict[str, Tensor]:
        """Its policies' weights, each under its group's name."""
        return self.snapshot()["weights"]

    def snapshot(self) -> dict[str, Any]:
        """Everything that `load_policy` needs. A function is code, so it is left out."""
        members = {
            k: None if isinstance(x, Scripted) else take_snapshot(x)
            for k, x in self.policies.items()
        }
        weights = _flat({name: x["weights"] for name, x in members.items() if x})
        groups = {name: group.to_data() for name, group in self.groups.items()}
        return {"policy": "Team", "groups": groups, "members": members, "weights": weights}

    def load_snapshot(self, snapshot: dict[str, Any], path: Path) -> None:
        """Load each group's weights, from a team's snapshot or, for a lone group, a policy's."""
        members = snapshot.get("members") or dict.fromkeys(self if len(self) == 1 else (), snapshot)
        if members.keys() != self.policies.keys():
            held = f"the groups {', '.join(members)}" if members else "one policy"
            raise StateError(
                f"{path} has {held}, and this team has {', '.join(self)}; load them one by one, "
                "with load_policy(path, group=…, into=team[…])"
            )
        for name, member in members.items():
            if member is not None and not isinstance(self[name], Scripted):
                load_into(self[name], member, path)


def policy_for(env: Any, kind: Callable[..., Any], *, seed: int = 0, **keywords: Any) -> Any:
    """`kind(observation_space, action_space, …)` or, for several agents, a `Team` of those.

    Each policy is given the `keywords`, and a seed that follows from `seed`.
    """
    if not env.groups:
        return kind(env.observation_space, env.action_space, seed=seed, **keywords)
    policies = {
        name: kind(group.observation_space, group.action_space, seed=_seed_of(seed, k), **keywords)
        for k, (name, group) in enumerate(env.groups.items())
    }
    return Team(env, policies)


def _seed_of(seed: int, number: int) -> int:
    """The first keeps the seed. The others' are unrelated to those of neighbouring runs."""
    return int(np.random.SeedSequence([seed, number]).generate_state(1)[0]) if number else seed


def _flat(weights: dict[str, dict[str, Any]]) -> dict[str, Tensor]:
    items = ((f"{name}.{key}", x) for name, own in weights.items() for key, x in own.items())
    return {key: x for key, x in items if isinstance(x, Tensor)}


def _reads_last_step(policy: Any) -> bool:
    return getattr(policy, "reads_last_step", False)


def _inner(policy: Any) -> Any:
    return policy.policy if isinstance(policy, Frozen) else policy


def _member(name: str, group: Group, policy: Any, seed: int) -> Any:
    if isinstance(policy, type) or not (hasattr(policy, "collect") or callable(policy)):
        raise ConfigError(
            f"{name} needs a policy, or a function from an observation to an action, not "
            f"{policy!r:.60}"
        )
    if not hasattr(policy, "collect"):
        return Scripted(policy, group, seed=seed)
    fix = f"build it from env.groups[{name!r}].observation_space and action_space"
    require_fitting_spaces(f"{name}'s policy", policy, group, fix)
    inner = _inner(policy)
    if group.state_space is not None and isinstance(inner, Policy):  # noqa: SIM102
        if STATE in (inner.acting_keys or [STATE]) or not hasattr(inner.options, "critic_keys"):
            raise ConfigError(
                f"{name}'s {type(inner).__name__} would act on the world's state, which is only "
                f"for a critic; leave {STATE} out of its actor_keys, or out of make_env"
            )
    return policy


def _takes(policy: Any, keyword: str) -> bool:
    if keyword == "deterministic":
        return True
    if isinstance(policy, Frozen | Scripted):
        return False
    return not isinstance(policy, Policy) or keyword in policy._explores_by


def _mask_of(policy: Any, group: Group, obs: Any, info: Any) -> np.ndarray | None:
    actions = group.actions
    for place in (obs, info) if actions.choice_sizes.size else ():
        if isinstance(place, Mapping) and group.mask_key in place:
            return actions.flat_mask(place[group.mask_key])
    has_none = info is not None and getattr(_inner(policy), "masked", False)
    return np.ones(actions.choice_sizes.sum(), bool) if has_none else None


def _keep_apart(policies: list[Any]) -> None:
    """Policies of one seed would draw the same noise, and so explore in step with each other."""
    seen: list[Policy[Any]] = []
    for policy in (each for each in policies if isinstance(each, Policy)):
        if any(policy is other for other in seen):
            if policy.state_size:
                raise ConfigError(
                    "one recurrent policy cannot remember for two groups; make them one group"
                )
            continue
        bits: Any = policy.progress.rng.bit_generator
        while any(bits.state == other.progress.rng.bit_generator.state for other in seen):
            bits.state = bits.jumped().state
        seen.append(policy)
