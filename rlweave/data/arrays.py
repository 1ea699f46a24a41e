"""Datasets from a user's own logged transitions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rlweave.data.dataset_buffer import DatasetBuffer
from rlweave.data.demonstrations import checked_episodes
from rlweave.data.episode_order import find_episodes
from rlweave.envs.spaces import Codec, space_from_data, space_to_data
from rlweave.framework.batch import as_arrays
from rlweave.framework.errors import ConfigError
from rlweave.framework.tree import Tree, flatten, leaf_at, map_leaves, unflatten

_MOST_CHOICES = 10_000  # whole numbers that span more are hardly the names of actions


def dataset_from_arrays(
    *,
    obs: Any,
    action: Any,
    reward: Any,
    next_obs: Any,
    terminated: Any,
    truncated: Any = None,
    action_mask: Any = None,
    next_action_mask: Any = None,
    observation_space: Space | None = None,
    action_space: Space | None = None,
    n_step: int = 1,
    seed: int = 0,
) -> DatasetBuffer:
    """Logged transitions, in any order, as a dataset for `rlweave.train` or `data_fetcher`.

    Each field has a row for each transition. It may be an array, a tensor, a list or a pandas
    column or table. For a Dict space it is a dict of those, and for a Tuple space a tuple.

    Args:
        obs: What the agent saw.
        action: What it did.
        reward: What it got.
        next_obs: What it saw next. It is kept as it is given.
        terminated: Whether the task ended there, so that nothing more could be earned.
        truncated: Whether the episode was cut off there, as by a time limit.
        action_mask: Which discrete actions were legal, if not all were.
        next_action_mask: Which were legal next.
        observation_space: By default the environment's, or without one an unbounded Box.
        action_space: By default the environment's. Without one, whole numbers give a Discrete
            or a MultiDiscrete, and other numbers the smallest Box that holds them.
        n_step: Rewards in each sampled target.
        seed: Seeds the sampling.
    """
    fields = {"obs": obs, "action": action, "reward": reward, "next_obs": _in_order(next_obs, obs)}
    fields |= {"terminated": terminated, "truncated": truncated}
    fields |= {"action_mask": action_mask, "next_action_mask": next_action_mask}
    stated = [
        None if space is None else space_to_data(space)
        for space in (observation_space, action_space)
    ]
    rows = {name: value for name, value in fields.items() if value is not None}
    return from_data({"rows": rows, "spaces": stated}, None, n_step=n_step, seed=seed)


def _in_order(later: Any, first: Any) -> Any:
    """Two tables with the same names of columns are matched by those."""
    if isinstance(later, Mapping) and isinstance(first, Mapping):
        return {key: _in_order(x, first.get(key)) for key, x in later.items()}
    ours, theirs = ([*getattr(table, "columns", ())] for table in (later, first))
    return later[theirs] if ours != theirs and {*ours} == {*theirs} else later


def as_data(dataset: DatasetBuffer) -> dict[str, Any]:
    """What `from_data` builds it from again."""
    own = dataset.observation_space, dataset.action_space
    stated = [space_to_data(x) if dataset.is_stated[k] else None for k, x in enumerate(own)]
    about: Any = {"ranks": dataset.ranks, "reference_scores": dataset.reference_scores}
    about |= {"lengths": dataset.lengths, "are_whole": dataset.has_whole_episodes}
    return {"rows": dataset.transitions(), "spaces": stated, "episodes": about}


def from_data(
    data: Mapping[str, Any], usual: tuple[Space, Space] | None, **sampling: Any
) -> DatasetBuffer:
    """A space that `data` does not state is the `usual` one, or else is made to fit the rows."""
    rows = _same_lengths({name: _numbers(name, x) for name, x in data["rows"].items()})
    if ("action_mask" in rows) != ("next_action_mask" in rows):
        raise ConfigError("give both action_mask and next_action_mask, or neither")
    rows.setdefault("truncated", np.zeros(len(rows["reward"]), bool))
    stated = [x and space_from_data(x) for x in data["spaces"]]
    known: Any = [usual[k] if x is None and usual else x for k, x in enumerate(stated)]
    seen = _observation_space(rows["obs"]) if known[0] is None else known[0]
    done = _action_space("action", rows["action"]) if known[1] is None else known[1]
    for name, space in (("obs", seen), ("next_obs", seen), ("action", done)):
        rows[name] = _shaped(name, rows[name], Codec(space, is_action=name == "action"))
    (rows,) = checked_episodes([rows], seen, done, are_numbered=False)
    if (episodes := data.get("episodes")) is None:
        ended = rows["terminated"] | rows["truncated"]
        order, lengths, are_whole = find_episodes(rows["obs"], rows["next_obs"], ended)
        rows = map_leaves(lambda x: x[order], rows)
        episodes = {"lengths": lengths, "are_whole": are_whole}
    size = len(rows["reward"]) + len(episodes["lengths"])
    dataset = DatasetBuffer(seen, done, [rows], rows=size, **episodes, **sampling)
    dataset.is_stated = stated[0] is not None, stated[1] is not None
    return dataset


def _numbers(name: str, value: Any) -> Tree:
    if isinstance(value, Mapping | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {str(key): _numbers(f"{name}.{key}", x) for key, x in items}
    try:
        if isinstance(array := as_arrays(value), dict):  # it was a Batch
            return array
        array = array.astype(float) if array.dtype == object else array  # a table of mixed columns
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{name} must hold numbers, as many in each row: {error}") from error
    if array.dtype.kind not in "biuf" or not array.ndim or not array.size:
        raise ConfigError(f"{name} must hold numbers for each transition, not {value!r:.60}")
    if len(odd := np.argwhere(~np.isfinite(array))):
        raise ConfigError(f"{name} is missing or infinite in row {odd[0, 0]}; leave such rows out")
    return array


def _same_lengths(rows: dict[str, Tree]) -> dict[str, Tree]:
    for name in ("obs", "action", "reward", "next_obs", "terminated"):
        if name not in rows:
            raise ConfigError(f"{name} is missing; give it for each transition")
    for path, leaf in flatten(rows).items():
        if len(leaf) != len(rows["reward"]):
            raise ConfigError(
                f"{'.'.join(path)} has {len(leaf):,} rows and reward has {len(rows['reward']):,}; "
                "give one of each for every transition"
            )
    return rows


def _shaped(name: str, tree: Tree, codec: Codec) -> Tree:
    """In the dtypes of the space. A table's rows are flat, and one column may have no axis."""
    leaves, given = [], flatten(tree)
    for leaf in codec.leaves:
        field = ".".join((name, *leaf.path))
        if leaf.path not in given:
            raise ConfigError(f"{field} is missing, and the space is {codec.space}")
        array = leaf_at(tree, leaf.path)
        if array[0].size == leaf.size and (array.ndim < 3 or leaf.size == 1):
            array = array.reshape(-1, *leaf.shape)
        with np.errstate(invalid="ignore", over="ignore"):
            typed = array.astype(leaf.dtype, copy=False)
        is_kept = leaf.dtype.kind == "f" or np.array_equal(typed, array)
        leaves.append((leaf.path, typed if is_kept else array))  # the checks name what is wrong
    return unflatten(leaves)


def _observation_space(obs: Tree) -> Space:
    if isinstance(obs, dict):
        return spaces.Dict([(key, _observation_space(x)) for key, x in obs.items()])
    if obs.dtype == np.uint8 and obs.ndim > 2:
        return spaces.Box(0, 255, obs.shape[1:], np.uint8)
    return spaces.Box(-np.inf, np.inf, obs.shape[1:] or (1,))


def _action_space(name: str, action: Tree) -> Space:
    if isinstance(action, dict):
        return spaces.Dict([(key, _action_space(f"{name}.{key}", x)) for key, x in action.items()])
    columns = action if action.ndim > 1 else action[:, None]
    low, high = (end.astype(np.float64) for end in (columns.min(0), columns.max(0)))
    if action.dtype.kind == "f" and (action % 1).any():
        margin = np.where(low == high, np.maximum(abs(low), 1), 0)  # a Box needs some width
        return spaces.Box((low - margin).astype("f"), (high + margin).astype("f"))
    if action.dtype.kind == "f" or (high - low).max() > _MOST_CHOICES:
        raise ConfigError(
            f"{name} holds whole numbers from {low.min():g} to {high.max():g} as {action.dtype}, "
            "which could be choices or amounts; give the environment or action_space, or store "
            "choices as small integers"
        )
    start = low.astype(np.int64)
    sizes = high.astype(np.int64) - start + 1
    if sizes.size == 1:
        return spaces.Discrete(sizes.item(), start=start.item())
    return spaces.MultiDiscrete(sizes, start=start)
