"""`rlweave eval`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from rlweave.cli import runs
from rlweave.cli.flags import parse
from rlweave.framework import ConfigError, OnlineRLContext, tune_process
from rlweave.framework.options import Count, Natural, check
from rlweave.middleware import evaluator
from rlweave.policies import load_policy
from rlweave.recipes import RunConfig
from rlweave.recipes.common import EVAL_SEED_OFFSET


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
    """Explore as in training, instead of taking the best action."""
    env: str | None = None
    """Another environment, or the one for a run that has no config.toml."""
    json: bool = False
    """Print one JSON object."""


def main(arguments: Sequence[str]) -> None:
    flags = parse(EvalFlags, "eval", arguments)
    episodes = check("episodes", flags.episodes, Count)
    seed = check("seed", flags.seed, Natural) + 2 * EVAL_SEED_OFFSET
    tune_process()
    policy, config = load_policy(flags.dir, best=flags.best), _config(flags)
    with runs.unbuildable_as_bad_input():
        env = config.make_env(min(episodes, config.eval_envs), seed)
    with env:
        for kind in ("observation_space", "action_space"):
            if getattr(env, kind) != getattr(policy, kind):
                raise ConfigError(
                    f"the policy's {kind} is {getattr(policy, kind)}, but {config.env} has "
                    f"{getattr(env, kind)}; use the environment that it was trained on"
                )
        ctx = OnlineRLContext()
        evaluator(policy, env, episodes, deterministic=not flags.sample)(ctx)
    returns, lengths = ctx.eval_output.returns.numpy(), ctx.eval_output.lengths.numpy()
    if flags.json:
        summary = {"mean_return": returns.mean(), "std_return": returns.std()}
        print(json.dumps({**summary, "returns": returns.tolist(), "lengths": lengths.tolist()}))
    else:
        print(
            f"mean return {returns.mean():.2f} ± {returns.std():.2f} over {episodes} episodes "
            f"(from {returns.min():.2f} to {returns.max():.2f}; mean length {lengths.mean():.0f})"
        )


def _config(flags: EvalFlags) -> RunConfig:
    if (flags.dir / runs.CONFIG).is_file():
        config = runs.stored_config(flags.dir)
        return config.merged({"env": flags.env or config.env})
    if flags.env is None:
        raise ConfigError(f"{flags.dir} has no {runs.CONFIG} to name its environment; add --env ID")
    return RunConfig(env=flags.env)
