"""Starts a new run from the weights and the observation normaliser of another."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlweave.envs import space_from_data
from rlweave.framework import ConfigError, Context, Middleware, RlweaveWarning, StateError, Task
from rlweave.framework.declare import middleware
from rlweave.framework.state import Record
from rlweave.middleware.checkpoint import main_policies
from rlweave.policies import Policy
from rlweave.policies.core import format1, format2
from rlweave.policies.core.loading import load_into, read_snapshot
from rlweave.policies.core.meaning import as_entries, is_fact, stored_facts

_INNER = "inner."
_NETWORK = re.compile(r"(?:inner\.)*[^.]+")
_BOUNDS = re.compile(r"(Box \[[^\]]*\]) from [^;]*")
_NETWORK_OPTIONS = (
    *("hidden_sizes", "activation", "read_as"),
    *("lstm_size", "gru_size", "last_action", "last_reward"),
    *("normalize_observations", "normalize_values"),
)


def initializer(source: str | os.PathLike[str] | Policy[Any], *policies: Any) -> Middleware:
    """Before a new run's first iteration, load another run's networks and normaliser.

    A resumed run does not read the source again. It may stand anywhere in the pipeline.

    Args:
        source: A run's folder, for its latest policy, one policy file, or a policy.
        policies: Those to load into; by default the one that is evaluated, or else trained.
    """
    state = Record(is_done=False)
    name = f"a {type(source).__name__}" if isinstance(source, Policy) else os.fspath(source)

    def load(task: Task[Any]) -> None:
        targets = policies or [each for each in main_policies(task) if each is not None][:1]
        if not targets:
            raise ConfigError("the pipeline has no policy; name one: initializer(source, policy)")
        snapshot = source.snapshot() if isinstance(source, Policy) else read_snapshot(source)
        notes = [note for policy in targets for note in _load(policy, snapshot, Path(name))]
        state.is_done = True
        if notes:
            message = f"starting from {name}: {'; '.join(dict.fromkeys(notes))}"
            warnings.warn(message, RlweaveWarning, stacklevel=2)

    @contextmanager
    def during(ctx: Context) -> Iterator[None]:
        if not state.is_done:
            ctx.defer(load)
        yield

    @middleware(uses={"initializer": state}, during=during, detail=name)
    def initializer(ctx: Context) -> None:
        if not state.is_done:
            raise ConfigError("initializer needs a Task; without one, use load_policy(…, into=…)")

    return initializer


def _load(policy: Any, snapshot: dict[str, Any], source: Path) -> list[str]:
    """Load what the two have in common, or nothing. Returns what the user should know."""
    if not isinstance(policy, Policy) or "options" not in snapshot:
        load_into(policy, snapshot, source)
        return []
    policy, snapshot, notes = _without_lone_wrappers(policy, snapshot)
    given, own = format2.upgraded(dict(snapshot["weights"])), policy.weights()
    if not any(map(is_fact, given)):
        given |= format1.file_facts(snapshot, policy)
    notes += _allow_other_bounds(given, own)
    theirs, ours = _networks(given), _networks(own)
    if not any(_network(key) in theirs for key, _ in policy.named_parameters()):
        raise StateError(
            f"cannot start from {source}: it has {', '.join(theirs)}, and this "
            f"{type(policy).__name__} has {', '.join(ours)}; use a run of the same algorithm"
        )
    fresh, unused = [x for x in ours if x not in theirs], [x for x in theirs if x not in ours]
    # Whether it is given action masks is a matter of the new environment. The scale of the values
    # goes with the critic.
    has_critic = any(_is(name, "critic") for name in theirs if name in ours)
    kept = ["masked", *["value_scale"] * (not has_critic)]
    weights = {k: x for k, x in given.items() if _network(k) not in unused and not _is(k, *kept)}
    weights |= {k: x for k, x in own.items() if _network(k) in fresh or _is(k, *kept)}
    lost = own.keys() - weights.keys()
    for part, what in (("prepare", "observations"), ("value_scale", "values")):
        if any(_is(key, part) for key in lost):
            notes.append(f"it did not normalise its {what}, and so neither does this run")
    try:
        policy.load_weights(weights)
    except StateError as error:
        raise StateError(f"cannot start from {source}: {error}{_hint(policy, snapshot)}") from error
    notes += [f"it has no {', '.join(fresh)}, which starts untrained"] * bool(fresh)
    return notes + [f"its {', '.join(unused)} is not taken"] * bool(unused)


def _without_lone_wrappers(policy: Any, snapshot: dict[str, Any]) -> tuple[Any, Any, list[str]]:
    """Look through a wrapper that only one side has, if it keeps its inner policy's actions."""
    inner = getattr(policy, "inner", None)
    if "inner" not in snapshot and inner is not None and inner.action_space == policy.action_space:
        policy, name = inner, type(policy).__name__
        policy, snapshot, notes = _without_lone_wrappers(policy, snapshot)
        return policy, snapshot, [f"it has no {name}, which starts untrained", *notes]
    if inner is None and "inner" in snapshot and _keeps_actions(snapshot):
        inside = [(k, x) for k, x in snapshot["weights"].items() if k.startswith(_INNER)]
        snapshot = snapshot["inner"] | {"weights": {k.removeprefix(_INNER): x for k, x in inside}}
        policy, snapshot, notes = _without_lone_wrappers(policy, snapshot)
        return policy, snapshot, ["the wrapper around its policy is not taken", *notes]
    return policy, snapshot, []


def _keeps_actions(snapshot: dict[str, Any]) -> bool:
    outer, inner = (space_from_data(x["action_space"]) for x in (snapshot, snapshot["inner"]))
    return outer == inner


def _allow_other_bounds(given: dict[str, Any], own: dict[str, Any]) -> list[str]:
    """Networks work in [-1, 1], so their actions stretch to whatever the bounds are."""
    notes = []
    for prefix in (key.removesuffix("meaning.outline") for key in own if is_fact(key)):
        facts = stored_facts(given, prefix)
        then, now = (x.get("action_space", "") for x in (facts, stored_facts(own, prefix)))
        if then != now and _BOUNDS.sub(r"\1", then) == _BOUNDS.sub(r"\1", now):
            given |= as_entries(facts | {"action_space": now}, prefix)
            notes.append(f"its actions are rescaled to the new bounds ({then}, and now {now})")
    return notes


def _network(key: str) -> str | None:
    """The network that a weight belongs to. `None` for statistics, which are no network."""
    found = _NETWORK.match(key)
    is_other = is_fact(key) or _is(key, "masked", "prepare", "value_scale")
    return None if is_other or not found else found[0]


def _is(key: str, *names: str) -> bool:
    return key.replace(_INNER, "").partition(".")[0] in names


def _networks(weights: dict[str, Any]) -> list[str]:
    return list(dict.fromkeys(filter(None, map(_network, weights))))


def _hint(policy: Any, snapshot: dict[str, Any]) -> str:
    while "inner" in snapshot and hasattr(policy, "inner"):
        policy, snapshot = policy.inner, snapshot["inner"]
    theirs, ours = snapshot["options"], policy.options.to_dict()
    differences = [
        f"policy.{name} is {theirs[name]!r} there and {ours[name]!r} here"
        for name in _NETWORK_OPTIONS
        if name in theirs and name in ours and theirs[name] != ours[name]
    ]
    return f" ({'; '.join(differences)})" if differences else ""
