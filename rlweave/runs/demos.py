"""Records a run's policies as a dataset."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from operator import itemgetter
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np

from rlweave.data import RolloutStorage
from rlweave.data.dataset_writer import require_room_for_dataset, save_demonstrations
from rlweave.data.demonstrations import FIELDS, MASKS, Demonstrations
from rlweave.envs import EnvManager
from rlweave.envs.gym.backend import episode_seed
from rlweave.envs.make import env_factory
from rlweave.framework import ConfigError, OnlineRLContext, RlweaveWarning, repeat
from rlweave.framework.checkpoints import list_snapshots, policy_path
from rlweave.framework.errors import CheckpointError
from rlweave.framework.files import DamagedFileError
from rlweave.framework.options import Count, Fraction, Natural, Options
from rlweave.framework.process import process_restored
from rlweave.framework.schedules import COUNTERS
from rlweave.framework.tree import map_leaves
from rlweave.middleware import inferencer, rolloutor
from rlweave.policies.core.loading import read_snapshot
from rlweave.recipes import RecipeConfig
from rlweave.runs import building, folders
from rlweave.runs.dataset_env import NORMALIZERS
from rlweave.runs.folders import Folder, PathLike
from rlweave.runs.saved_policy import policy_and_design
from rlweave.runs.scoring import with_design

RankBy = Literal["checkpoint", "return", "mean-return"]


@dataclass(frozen=True, kw_only=True)
class _Plan(Options):
    first: Natural | None
    last: Natural | None
    step: Count | None
    episodes: Count
    rank_by: RankBy | None
    ranks: tuple[float, ...]
    seed: Natural
    epsilon: Fraction
    max_episode_steps: Count


class Snapshot(NamedTuple):
    path: Path
    env_step: int


@process_restored()
def demos(
    run: Folder,
    /,
    output: PathLike | None = None,
    *,
    first: int | None = None,
    last: int | None = None,
    step: int | None = None,
    episodes: int = 3,
    rank_by: RankBy | None = None,
    ranks: Sequence[float] = (),
    seed: int = 0,
    epsilon: float = 0.2,
    max_episode_steps: int = 30_000,
    env: Any = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[str] | None = None,
    overwrite: bool = False,
) -> Path:
    """Record a run's snapshots, or else its latest policy, as they explore, as a Minari dataset.

    Args:
        output: The dataset's folder; by default `demos` in the run's.
        first: The first checkpoint to play. Number k was saved on reaching k times the run's
            period.
        last: No later checkpoint is played.
        step: The distance between two checkpoints that are played.
        episodes: Episodes from each checkpoint.
        rank_by: Later checkpoints rank higher (the default, if there are several), or higher
            returns, or a checkpoint's mean.
        ranks: Your own ranking: a number for each checkpoint, or for each episode. Higher is
            better.
        seed: The first checkpoint plays with this seed, the second with the next, and so on.
        epsilon: The share of random actions, for a policy that explores by them.
        max_episode_steps: Cut off an episode that is still going, with a warning.
        env: Another environment, or the one for a run that has no config.toml.
        env_kwargs: Keywords for the environment, which override the run's.
        wrappers: Wrappers, inner first, in place of the run's.
        overwrite: Replace a dataset that rlweave wrote there.

    Returns:
        The dataset's folder.
    """
    arguments = locals()
    plan = _Plan(**{each.name: arguments[each.name] for each in fields(_Plan)})
    config = folders.playing_config(run, env=env, env_kwargs=env_kwargs, wrappers=wrappers)
    _record(run, config, plan, output := Path(output or run.path / "demos").expanduser(), overwrite)
    return output


def _record(run: Folder, config: RecipeConfig, plan: _Plan, output: Path, overwrite: bool) -> None:
    chosen = _chosen(_snapshots(run), plan, run.path)
    if config.vector == "tensor":
        if folders.is_users(config.env):
            raise ConfigError("demos are recorded in a Gymnasium environment, not in a simulator")
        config = config.merged({"vector": "separate", "action_bound": None})  # the same task
    _require_one_ranking(plan, len(chosen))
    require_room_for_dataset(output, overwrite)
    episodes, facts = [], []
    for seed, (number, snapshot) in enumerate(chosen.items(), plan.seed):
        policy, design = policy_and_design(replace(run, path=snapshot.path))
        own = with_design(config, design)
        with building.unbuildable_as_bad_input():
            env = own.make_env(1, seed=seed)
        with env, env.scoring(), policy.evaluating(seed):
            if env.groups:
                raise ConfigError("a Minari dataset is of one agent, and this run has several")
            played = [_play(policy, env, k, plan) for k in range(plan.episodes)]
        returns = ", ".join(f"{episode['reward'].sum(dtype=float):.1f}" for episode in played)
        print(f"checkpoint {number} ({snapshot.env_step:,} steps): {returns}", flush=True)
        episodes += played
        for k in range(plan.episodes):
            reset = {"seed": episode_seed(seed, 0, k)} if config.vector == "separate" else {}
            facts.append({"checkpoint": number, "env_step": snapshot.env_step, **reset})
    scores = _scores(plan, np.array([episode["reward"].sum(dtype=float) for episode in episodes]))
    shown = Demonstrations(env.observation_space, env.action_space, episodes, ranks=scores)
    # Snapshots that each have their own design share no environment.
    spec = _spec(config) if own == config and config.vector == "separate" else None
    save_demonstrations(shown, output, episode_metadata=facts, env_spec=spec, overwrite=overwrite)
    print(
        f"wrote {output}: {len(shown):,} episodes and {shown.lengths.sum():,} steps, with returns "
        f"from {shown.returns.min():.1f} to {shown.returns.max():.1f}"
    )


def _snapshots(run: Folder) -> dict[int, Snapshot]:
    """By checkpoint number. A hand-built run has no known period, so its own count from 1."""
    folder, paths = run.path, list_snapshots(run.path)
    if not paths:
        read_snapshot(folder)  # it says why, if there is no policy at all
        paths = [folder if folder.is_file() else policy_path(folder, "latest")]
    period = {}
    if (folder / folders.CONFIG).is_file():
        period = run.config.period("checkpoint")
    found: dict[int, Snapshot] = {}
    for number, path in enumerate(paths, 1):
        try:
            saved = read_snapshot(path)
        except DamagedFileError as error:
            warnings.warn(f"{error}; it is left out", RlweaveWarning, stacklevel=2)
            continue
        for unit, length in period.items():
            number = saved[COUNTERS[unit]] // length
        # A later one of the same number was saved because the run stopped there.
        found.setdefault(number, Snapshot(path, saved["env_step"] or 0))
    if not found:
        raise CheckpointError(f"every snapshot in {folder} is damaged; copy the run again")
    return found


def _chosen(found: dict[int, Snapshot], plan: _Plan, folder: Path) -> dict[int, Snapshot]:
    if (plan.first, plan.last, plan.step) == (None, None, None):
        return found
    first = min(found) if plan.first is None else plan.first
    last = max(first, *found) if plan.last is None else plan.last
    if first > last:
        raise ConfigError(f"the first checkpoint, {first}, is after the last, {last}; swap them")
    wanted = range(first, last + 1, plan.step or 1)
    if missing := [number for number in wanted[: len(found) + 13] if number not in found]:
        raise ConfigError(
            f"{folder} has no snapshot of checkpoint {_listed(missing)}; it has "
            f"{_listed(list(found), end=True)}, so change --first, --last or --step"
        )
    return {number: found[number] for number in wanted}


def _listed(numbers: list[int], *, end: bool = False) -> str:
    rest = ["…", *numbers[-1:] * end] if len(numbers) > 12 else []
    return ", ".join(map(str, [*numbers[:12], *rest]))


def _require_one_ranking(plan: _Plan, checkpoints: int) -> None:
    if plan.ranks and plan.rank_by:
        raise ConfigError("--ranks and --rank-by both give the ranking; leave one out")
    if len(plan.ranks) not in (0, checkpoints, checkpoints * plan.episodes):
        raise ConfigError(
            f"--ranks has {len(plan.ranks)} numbers; give one for each of the {checkpoints} "
            f"checkpoints, or for each of the {checkpoints * plan.episodes} episodes"
        )


def _scores(plan: _Plan, returns: np.ndarray) -> np.ndarray:
    by_checkpoint = returns.reshape(-1, plan.episodes)
    known = {"return": returns, "mean-return": by_checkpoint.mean(1)}
    rank_by = plan.rank_by or ("checkpoint" if len(by_checkpoint) > 1 else "return")
    scores = plan.ranks or known.get(rank_by, np.arange(len(by_checkpoint)))
    return np.repeat(scores, len(returns) // len(scores))


def _play(policy: Any, env: EnvManager, episode: int, plan: _Plan) -> dict[str, Any]:
    ctx, storage = OnlineRLContext(), RolloutStorage()
    if "epsilon" in policy._explores_by:
        ctx.collect_kwargs["epsilon"] = plan.epsilon
    env.reset(episode=episode)
    repeat(
        inferencer(policy, env),
        rolloutor(_memory_of(policy), env, storage),
        until=lambda ctx: ctx.env_episode or ctx.env_step >= plan.max_episode_steps,
    )(ctx)
    arrays, only_env = storage.arrays(), itemgetter((slice(None), 0))
    steps = {
        name: map_leaves(only_env, arrays[name]) for name in (*FIELDS, *MASKS) if name in arrays
    }
    if not ctx.env_episode:
        steps["truncated"][-1] = True
        message = f"an episode was cut off at {ctx.env_step:,} steps; give it a time limit"
        warnings.warn(message, RlweaveWarning, stacklevel=2)
    return steps


def _memory_of(policy: Any) -> Any:
    """Given the whole policy, `rolloutor` would move its normaliser."""
    return SimpleNamespace(reads_last_step=policy.reads_last_step, remember=policy.remember)


def _spec(config: RecipeConfig) -> Any:
    with env_factory(
        config.env, config.env_kwargs, config.wrappers, as_is=config.env_as_is
    )() as env:
        spec = env.spec
    if spec is None or (
        config.env_as_is and any("NormalizeObservation" in x for x in config.wrappers)
    ):
        return None  # the statistics that the wrapper had are gone
    kept = tuple(layer for layer in spec.additional_wrappers if layer.name not in NORMALIZERS)
    return replace(spec, additional_wrappers=kept)  # the episodes are recorded without those
