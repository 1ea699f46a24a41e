"""REINFORCE: whole episodes, Monte Carlo returns, and one pass of minibatches."""

from dataclasses import dataclass, field
from pathlib import Path

from rlweave import OnlineRLContext, Task
from rlweave.framework.options import Count, Size
from rlweave.middleware import epochs, monte_carlo_estimator, trainer
from rlweave.policies import PGOptions, PGPolicy
from rlweave.recipes.config.run import RunConfig
from rlweave.recipes.parts.common import collecting, reporting


@dataclass(frozen=True, kw_only=True)
class PGConfig(RunConfig, runs_on_ray=True):
    _takes_memory = False
    collect_episodes: Size = 8
    """Whole episodes in each collection."""
    batch_size: Count = 64
    """Transitions in each update."""
    policy: PGOptions = field(default_factory=PGOptions)


def build(config: PGConfig, run_dir: Path) -> Task[OnlineRLContext]:
    env = config.make_env()
    policy = PGPolicy(env.observation_space, env.action_space, **config.policy_keywords())
    return Task(OnlineRLContext()).use(
        collecting(config, policy, env, episodes=config.collect_episodes),
        *config.clipping(),
        monte_carlo_estimator(policy),
        *config.decay("learning_rate"),
        epochs(trainer(policy), batch_size=config.batch_size, seed=config.seed),
        *reporting(config, policy, run_dir),
    )
