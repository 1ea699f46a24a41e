"""`rlweave eval`."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import tyro

from rlweave.cli import runs
from rlweave.cli.curves import shortfall
from rlweave.cli.flags import parse
from rlweave.cli.saved_policy import policy_and_design
from rlweave.cli.video import filmed_env
from rlweave.envs import EnvManager
from rlweave.envs.agents.groups import INDEX, STATE
from rlweave.envs.agents.make import world_module
from rlweave.envs.design import design_wrapper
from rlweave.envs.fit import require_fitting_spaces
from rlweave.framework import OnlineRLContext, tune_process
from rlweave.framework.batch import as_arrays
from rlweave.framework.metrics import score_text
from rlweave.framework.options import Count, Natural, check
from rlweave.middleware import evaluator
from rlweave.middleware.evaluate import EVAL_SEED_OFFSET
from rlweave.recipes import RecipeConfig

_MOST_SIMULATED = 1024


@dataclass(frozen=True)
class EvalFlags:
    """Score a run's policy on episodes that neither training nor its evaluations have seen."""

    dir: tyro.conf.Positional[Path]
    """The run's folder."""
    episodes: int = 10
    """Episodes to play."""
    seed: int = 0
    """Chooses the episodes."""
    best: bool = False
    """Take the policy of the best evaluation, not the latest one."""
    sample: bool = False
    """Sample actions, instead of taking the best one. DQN takes a random one 5% of the time."""
    env: str | None = None
    """Another environment, or the one for a run that has no config.toml."""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """Keywords for the environment, which override the run's."""
    wrappers: tuple[str, ...] | None = None
    """Wrappers, inner first, in place of the run's."""
    device: str | None = None
    """For a tensor simulator, where to build it, in place of the run's device."""
    trust_code: bool = False
    """Run whatever code the run names."""
    json: bool = False
    """Print one JSON object."""
    video: Path | None = None
    """Film the first episode into this .mp4 or .gif file."""


def main(arguments: Sequence[str]) -> None:
    flags = parse(EvalFlags, "eval", arguments)
    episodes = check("episodes", flags.episodes, Count)
    seed = check("seed", flags.seed, Natural) + 2 * EVAL_SEED_OFFSET
    tune_process()
    policy, design = policy_and_design(flags.dir, best=flags.best, trust_code=flags.trust_code)
    config = runs.playing_config(flags)
    config = with_design(config, design)
    if world_module(config.env) and not (runs.home_of(flags.dir) / runs.CONFIG).is_file():
        config = config.merged(_agent_settings(policy))
    if (
        (flags.dir / runs.CONFIG).is_file()
        and not flags.best
        and (short := shortfall(flags.dir, vars(config)))
    ):
        print(f"this run is unfinished: its policy is from {short}", file=sys.stderr)
    count = min(episodes, config.eval_envs)

    def play(env: EnvManager, episodes: int) -> Any:
        fix = "use the environment, --env-kwargs and --wrappers that it was trained with"
        require_fitting_spaces("the policy", policy, env, fix, observation_bounds=True)
        ctx = OnlineRLContext()
        evaluator(policy, env, episodes=episodes, deterministic=not flags.sample)(ctx)
        return ctx.eval_output

    scores = filmed = None
    if flags.video:
        # A vector environment cannot be filmed, so a separate one plays an extra episode.
        is_scored = config.vector == "separate"
        with filmed_env(config, count if is_scored else 1, seed, flags.video) as env:
            filmed = play(env, episodes if is_scored else 1)
        scores = filmed if is_scored else None
    if scores is None:
        with scoring_env(config, episodes, seed) as env:
            scores = play(env, episodes)
    _report(flags.json, design, **as_arrays(scores))
    if filmed is not None:
        which = "the first episode" if filmed is scores else "an episode that is not scored"
        facts = f"return {score_text(float(filmed.returns[0]))}, {int(filmed.lengths[0]):,} steps"
        print(f"wrote {flags.video}: {which} ({facts})", file=sys.stderr)


def scoring_env(config: RecipeConfig, episodes: int, seed: int) -> EnvManager:
    """A user's simulator plays all at once, as it may have only one start for each environment."""
    is_users = config.vector == "tensor" and ":" in config.env
    with runs.unbuildable_as_bad_input():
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


def _report(
    as_json: bool,
    design: list[float] | None,
    returns: np.ndarray,
    lengths: np.ndarray,
    successes: np.ndarray | None = None,
    group_returns: dict[str, np.ndarray] | None = None,
) -> None:
    # A group has a return only in the episodes that it took part in.
    groups = {name: x[~np.isnan(x)] for name, x in (group_returns or {}).items()}
    groups = {name: x for name, x in groups.items() if len(x)}
    if as_json:
        summary = {"mean_return": returns.mean(), "std_return": returns.std()}
        summary |= {} if successes is None else {"success_rate": successes.mean()}
        summary |= {} if design is None else {"design": design}
        by_group = {k: {"mean_return": x.mean(), "returns": x.tolist()} for k, x in groups.items()}
        summary |= {"groups": by_group} if groups else {}
        print(json.dumps({**summary, "returns": returns.tolist(), "lengths": lengths.tolist()}))
    else:
        episodes = f"{len(returns):,} episode{'s' * (len(returns) > 1)}"
        mean, std, low, high = (score_text(of(returns)) for of in (np.mean, np.std, min, max))
        print(
            f"mean return {mean} ± {std} over {episodes} "
            f"(from {low} to {high}; mean length {lengths.mean():.0f})"
            + ("" if successes is None else f"; success rate {successes.mean():.3f}")
        )
        for name, own in groups.items() if len(group_returns or ()) > 1 else ():
            print(f"  {name}: {score_text(own.mean())} ± {score_text(own.std())}")
        if design is not None:
            print(f"on the design [{', '.join(f'{x:.4g}' for x in design)}]")
