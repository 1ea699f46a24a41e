"""PQN: an ε-greedy rollout in many environments, Q(λ) targets, then a few epochs on them."""

from dataclasses import dataclass, field
from pathlib import Path

from rlweave import OnlineRLContext, Task
from rlweave.framework import Middleware
from rlweave.framework.options import Count, Epochs, Fraction, Natural
from rlweave.middleware import epochs, epsilon_greedy, for_each_group, gae_estimator, trainer
from rlweave.middleware.schedule import EXPLORING_SHARE
from rlweave.policies import PQNOptions, PQNPolicy, policy_for
from rlweave.recipes.config.run import RunConfig
from rlweave.recipes.parts.common import collecting, reporting


@dataclass(frozen=True, kw_only=True)
class PQNConfig(RunConfig, runs_on_ray=True):
    _takes_memory = False
    max_env_steps: Natural | None = 500_000
    """Stop at this total of transitions."""
    num_envs: Count = 32
    """Environments to collect from."""
    collect_steps: Count = 32
    """Steps in each environment for one rollout."""
    batch_size: Count = 128
    """Transitions in each update."""
    epochs: Epochs = 4
    """Passes through each rollout."""
    q_lambda: Fraction = 0.65
    """From one-step targets (0) to the returns of the whole rollout (1)."""
    epsilon_start: Fraction | None = None
    """The first chance of a random action; by default 1, or with init_from the last."""
    epsilon_end: Fraction = 0.05
    """The last one."""
    epsilon_env_steps: Count | None = None
    """Steps from the first to the last; by default 30% of the run."""
    eval_env_steps: Count | None = 50_000
    """Steps between evaluations; None turns them off."""
    policy: PQNOptions = field(default_factory=PQNOptions)

    @property
    def epsilons(self) -> tuple[float, float]:
        """The first and the last."""
        usual = 1.0 if self.starts_at_random else self.epsilon_end
        return usual if self.epsilon_start is None else self.epsilon_start, self.epsilon_end


def q_lambda_updates(config: PQNConfig, policy: PQNPolicy) -> list[Middleware]:
    """Compute the targets of what was collected, then run the epochs of updates."""
    return [
        *config.clipping(),
        gae_estimator(policy, gae_lambda=config.q_lambda),  # over the best Q-values, it is Q(λ)
        *config.decay("learning_rate"),
        epochs(
            trainer(policy), times=config.epochs, batch_size=config.batch_size, seed=config.seed
        ),
    ]


def build(config: PQNConfig, run_dir: Path) -> Task[OnlineRLContext]:
    env = config.make_env()
    policy = policy_for(env, PQNPolicy, **config.policy_keywords())
    exploring = config.span(config.epsilon_env_steps, EXPLORING_SHARE)
    return Task(OnlineRLContext()).use(
        epsilon_greedy(*config.epsilons, **exploring),
        collecting(config, policy, env, steps=config.collect_steps),
        *for_each_group(policy, lambda each: q_lambda_updates(config, each)),
        *reporting(config, policy, run_dir),
    )
