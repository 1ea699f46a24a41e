"""`rlweave demos`."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import tyro

from rlweave.cli import runs
from rlweave.cli.datasets import NORMALIZERS
from rlweave.cli.evaluate import with_design
from rlweave.cli.flags import parse
from rlweave.cli.saved_policy import policy_and_design
from rlweave.data import RolloutStorage
from rlweave.data.datasets import require_room_for_dataset, save_demonstrations
from rlweave.data.demonstrations import FIELDS, MASKS, Demonstrations
from rlweave.envs import EnvManager
from rlweave.envs.gym.backend import episode_seed
from rlweave.envs.make import env_factory
from rlweave.framework import ConfigError, OnlineRLContext, RlweaveWarning, repeat, tune_process
from rlweave.framework.checkpoints import list_snapshots
from rlweave.framework.errors import CheckpointError
from rlweave.framework.files import DamagedFileError
from rlweave.framework.options import Count, Fraction, Natural, Options
from rlweave.framework.schedules import COUNTERS
from rlweave.framework.tree import map_leaves
from rlweave.middleware import inferencer, rolloutor
from rlweave.policies.core.loading import read_snapshot
from rlweave.recipes import RecipeConfig


@dataclass(frozen=True, kw_only=True)
class DemosFlags(Options):
    """Record a run's snapshots as they explore, and write the episodes as a Minari dataset."""

    dir: tyro.conf.Positional[Path]
    """The folder of a run that was trained with --snapshots."""
    output: Path | None = None
    """The dataset's folder; by default DIR/demos."""
    first: Natural | None = None
    """The first checkpoint to play. Number k was saved on reaching k times the run's period."""
    last: Natural | None = None
    """No later checkpoint is played."""
    step: Count | None = None
    """The distance between two checkpoints that are played."""
    episodes: Count = 3
    """Episodes from each checkpoint."""
    rank_by: Literal["checkpoint", "return", "mean-return"] | None = None
    """Later checkpoints rank higher (the default), or higher returns, or a checkpoint's mean."""
    ranks: tuple[float, ...] = ()
    """Your own ranking: a number for each checkpoint, or for each episode. Higher is better."""
    seed: Natural = 0
    """The first checkpoint plays with this seed, the second with the next, and so on."""
    epsilon: Fraction = 0.2
    """The share of random actions, for a policy that explores by them."""
    max_episode_steps: Count = 30_000
    """Cut off an episode that is still going, with a warning."""
    env: str | None = None
    """Another environment, or the one for a run that has no config.toml."""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """Keywords for the environment, which override the run's."""
    wrappers: tuple[str, ...] | None = None
    """Wrappers, inner first, in place of the run's."""
    trust_code: bool = False
    """Run whatever code the run names."""
    overwrite: bool = False
    """Replace a dataset that this command wrote there."""


class Snapshot(NamedTuple):
    path: Path
    env_step: int


def main(arguments: Sequence[str]) -> None:
    flags = parse(DemosFlags, "demos", arguments)
    output = (flags.output or flags.dir / "demos").expanduser()
    chosen = _chosen(_snapshots(flags.dir, flags.trust_code), flags)
    config = runs.playing_config(flags)
    if config.vector == "tensor":
        if ":" in config.env:
            raise ConfigError("demos are recorded in a Gymnasium environment, not in a simulator")
        config = config.merged({"vector": "separate", "action_bound": None})  # the same task
    _require_one_ranking(flags, len(chosen))
    require_room_for_dataset(output, flags.overwrite)
    tune_process()
    episodes, facts = [], []
    for seed, (number, snapshot) in enumerate(chosen.items(), flags.seed):
        policy, design = policy_and_design(snapshot.path, trust_code=flags.trust_code)
        own = with_design(config, design)
        with runs.unbuildable_as_bad_input():
            env = own.make_env(1, seed=seed)
        with env, env.scoring(), policy.evaluating(seed):
            if env.groups:
                raise ConfigError("a Minari dataset is of one agent, and this run has several")
            played = [_play(policy, env, k, flags) for k in range(flags.episodes)]
        returns = ", ".join(f"{episode['reward'].sum(dtype=float):.1f}" for episode in played)
        print(f"checkpoint {number} ({snapshot.env_step:,} steps): {returns}", flush=True)
        episodes += played
        for k in range(flags.episodes):
            reset = {"seed": episode_seed(seed, 0, k)} if config.vector == "separate" else {}
            facts.append({"checkpoint": number, "env_step": snapshot.env_step, **reset})
    scores = _scores(flags, np.array([episode["reward"].sum(dtype=float) for episode in episodes]))
    shown = Demonstrations(env.observation_space, env.action_space, episodes, ranks=scores)
    # Snapshots that each have their own design share no environment.
    spec = _spec(config) if own == config and config.vector == "separate" else None
    save_demonstrations(
        shown, output, episode_metadata=facts, env_spec=spec, overwrite=flags.overwrite
    )
    print(
        f"wrote {output}: {len(shown):,} episodes and {shown.lengths.sum():,} steps, with returns "
        f"from {shown.returns.min():.1f} to {shown.returns.max():.1f}"
    )


def _snapshots(folder: Path, trust_code: bool) -> dict[int, Snapshot]:
    """By checkpoint number. A hand-built run has no known period, so its own count from 1."""
    paths = list_snapshots(folder)
    if not paths:
        raise ConfigError(
            f"there are no snapshots in {folder}; give a run that was trained with --snapshots"
        )
    period = {}
    if (folder / runs.CONFIG).is_file():
        period = runs.stored_config(folder, trust_code=trust_code).period("checkpoint")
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


def _chosen(found: dict[int, Snapshot], flags: DemosFlags) -> dict[int, Snapshot]:
    if (flags.first, flags.last, flags.step) == (None, None, None):
        return found
    first = min(found) if flags.first is None else flags.first
    last = max(first, *found) if flags.last is None else flags.last
    if first > last:
        raise ConfigError(f"the first checkpoint, {first}, is after the last, {last}; swap them")
    wanted = range(first, last + 1, flags.step or 1)
    if missing := [number for number in wanted[: len(found) + 13] if number not in found]:
        raise ConfigError(
            f"{flags.dir} has no snapshot of checkpoint {_listed(missing)}; it has "
            f"{_listed(list(found), end=True)}, so change --first, --last or --step"
        )
    return {number: found[number] for number in wanted}


def _listed(numbers: list[int], *, end: bool = False) -> str:
    rest = ["…", *numbers[-1:] * end] if len(numbers) > 12 else []
    return ", ".join(map(str, [*numbers[:12], *rest]))


def _require_one_ranking(flags: DemosFlags, checkpoints: int) -> None:
    if flags.ranks and flags.rank_by:
        raise ConfigError("--ranks and --rank-by both give the ranking; leave one out")
    if len(flags.ranks) not in (0, checkpoints, checkpoints * flags.episodes):
        raise ConfigError(
            f"--ranks has {len(flags.ranks)} numbers; give one for each of the {checkpoints} "
            f"checkpoints, or for each of the {checkpoints * flags.episodes} episodes"
        )


def _scores(flags: DemosFlags, returns: np.ndarray) -> np.ndarray:
    by_checkpoint = returns.reshape(-1, flags.episodes)
    known = {"return": returns, "mean-return": by_checkpoint.mean(1)}
    scores = flags.ranks or known.get(flags.rank_by or "", np.arange(len(by_checkpoint)))
    return np.repeat(scores, len(returns) // len(scores))


def _play(policy: Any, env: EnvManager, episode: int, flags: DemosFlags) -> dict[str, Any]:
    ctx, storage = OnlineRLContext(), RolloutStorage()
    if "epsilon" in policy._explores_by:
        ctx.collect_kwargs["epsilon"] = flags.epsilon
    env.reset(episode=episode)
    repeat(
        inferencer(policy, env),
        rolloutor(None, env, storage),  # given the policy, it would move its normaliser
        until=lambda ctx: ctx.env_episode or ctx.env_step >= flags.max_episode_steps,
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
