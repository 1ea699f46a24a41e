"""Scores a saved policy."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rlweave.envs import EnvManager
from rlweave.envs.agents.groups import INDEX, STATE
from rlweave.envs.agents.make import world_module
from rlweave.envs.design import design_wrapper
from rlweave.envs.fit import require_fitting_spaces
from rlweave.framework import OnlineRLContext
from rlweave.framework.batch import as_arrays
from rlweave.framework.metrics import score_text
from rlweave.framework.options import Count, Natural, check
from rlweave.framework.process import process_restored
from rlweave.middleware import evaluator
from rlweave.middleware.evaluate import EVAL_SEED_OFFSET
from rlweave.recipes import RecipeConfig
from rlweave.runs import building, folders
from rlweave.runs.folders import Folder, PathLike
from rlweave.runs.plots.curves import shortfall
from rlweave.runs.saved_policy import policy_and_design
from rlweave.runs.video import filmed_env

_MOST_SIMULATED = 1024


@process_restored()
def evaluate(
    run: Folder,
    /,
    *,
    episodes: int = 10,
    seed: int = 0,
    best: bool = False,
    sample: bool = False,
    env: Any = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[str] | None = None,
    device: str | None = None,
    video: PathLike | None = None,
    opponent: Any = None,
) -> dict[str, Any]:
    """Score a run's policy on episodes that neither training nor its evaluations have seen.

    Args:
        episodes: Episodes to play.
        seed: Chooses the episodes.
        best: Take the policy of the best evaluation, not the latest one.
        sample: Sample actions, instead of taking the best one. DQN takes a random one 5% of the
            time.
        env: Another environment, or the one for a run that has no config.toml.
        env_kwargs: Keywords for the environment, which override the run's.
        wrappers: Wrappers, inner first, in place of the run's.
        device: For a tensor simulator, where to build it, in place of the run's device.
        video: Film the first episode into this .mp4 or .gif file.
        opponent: In a game, who plays the other seats, in place of the run's: random, self, a
            run's folder or module:function.

    Returns:
        `mean_return`, `std_return`, and each episode's `returns` and `lengths`. Where they apply,
        also `success_rate`, `groups`, `design`, and against an opponent `wins`, `draws`, `losses`
        and each episode's `outcomes` and `seats`.
    """
    episodes = check("episodes", episodes, Count)
    seed = check("seed", seed, Natural) + 2 * EVAL_SEED_OFFSET
    policy, design = policy_and_design(run, best=best)
    changes = {"env": env, "env_kwargs": env_kwargs, "wrappers": wrappers, "opponent": opponent}
    config = folders.playing_config(run, device, **changes)
    config = with_design(config, design)
    if world_module(config.env) and not (folders.home_of(run.path) / folders.CONFIG).is_file():
        config = config.merged(_agent_settings(policy))
    if (
        (run.path / folders.CONFIG).is_file()
        and not best
        and (short := shortfall(run.path, vars(config)))
    ):
        print(f"this run is unfinished: its policy is from {short}", file=sys.stderr)
    count = min(episodes, config.eval_envs)

    def play(env: EnvManager, episodes: int) -> Any:
        fix = "use the environment, --env-kwargs and --wrappers that it was trained with"
        require_fitting_spaces("the policy", policy, env, fix, observation_bounds=True)
        ctx = OnlineRLContext()
        evaluator(
            policy, env, episodes=episodes, deterministic=not sample, opponent=config.rival()
        )(ctx)
        return ctx.eval_output

    scores = filmed = None
    if video:
        # A vector environment cannot be filmed, so a separate one plays an extra episode.
        is_scored = config.vector == "separate"
        with filmed_env(config, count if is_scored else 1, seed, Path(video)) as manager:
            filmed = play(manager, episodes if is_scored else 1)
        scores = filmed if is_scored else None
    if scores is None:
        with scoring_env(config, episodes, seed) as manager:
            scores = play(manager, episodes)
    if filmed is not None:
        which = "the first episode" if filmed is scores else "an episode that is not scored"
        facts = f"return {score_text(float(filmed.returns[0]))}, {int(filmed.lengths[0]):,} steps"
        print(f"wrote {video}: {which} ({facts})", file=sys.stderr)
    return _summary(design, **as_arrays(scores))


def scoring_env(config: RecipeConfig, episodes: int, seed: int) -> EnvManager:
    """A user's simulator plays all at once, as it may have only one start for each environment."""
    is_users = config.vector == "tensor" and folders.is_users(config.env)
    with building.unbuildable_as_bad_input():
        most = max(config.eval_envs, _MOST_SIMULATED * is_users)
        return config.make_env(min(episodes, most), seed=seed)


def _agent_settings(policy: Any) -> dict[str, Any]:
    """How the agents of a run that has no config were grouped, and what they were shown."""
    groups = getattr(policy, "groups", {})
    keys = getattr(next(iter(groups.values()), policy).observation_space, "spaces", {})
    members = {name: list(group.agents) for name, group in groups.items()}
    settings = {"groups": members, "agent_index": INDEX in keys, "world_state": STATE in keys}
    is_listed = STATE in keys and "present" in getattr(keys[STATE], "spaces", ())
    return settings | {"pool_agents_above": None if is_listed else 1}


def with_design(config: RecipeConfig, design: list[float] | None) -> RecipeConfig:
    if design is None:
        return config
    return config.merged({"wrappers": (*config.wrappers, design_wrapper(design))})


def _summary(
    design: list[float] | None,
    returns: np.ndarray,
    lengths: np.ndarray,
    successes: np.ndarray | None = None,
    group_returns: dict[str, np.ndarray] | None = None,
    outcomes: Any = None,
    seats: Any = None,
) -> dict[str, Any]:
    summary: dict[str, Any] = {"mean_return": returns.mean().item()}
    summary |= {"std_return": returns.std().item()}
    summary |= {} if successes is None else {"success_rate": successes.mean().item()}
    summary |= {} if design is None else {"design": design}
    if outcomes is not None:
        signs = {"wins": 1, "draws": 0, "losses": -1}
        summary |= {name: int((outcomes == sign).sum()) for name, sign in signs.items()}
        summary |= {"outcomes": outcomes.astype(int).tolist(), "seats": seats.tolist()}
    for name, own in (group_returns or {}).items():
        if len(own := own[~np.isnan(own)]):  # it has a return only where it took part
            scores = {"mean_return": own.mean().item(), "returns": own.tolist()}
            summary.setdefault("groups", {})[name] = scores
    return summary | {"returns": returns.tolist(), "lengths": lengths.tolist()}
