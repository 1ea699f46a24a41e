"""Rainbow: distributional Q-learning from prioritised n-step replay, for Discrete actions."""

from dataclasses import dataclass, field
from pathlib import Path

from rlweave import OnlineRLContext, Task
from rlweave.framework.options import Count, Fraction, NonNegative
from rlweave.middleware import epsilon_greedy, for_each_group
from rlweave.middleware.schedule import EXPLORING_SHARE
from rlweave.policies import RainbowOptions, RainbowPolicy, policy_for
from rlweave.recipes.config.run import OffPolicyConfig, SomeUpdates
from rlweave.recipes.parts.common import collecting, replay_updates, reporting


@dataclass(frozen=True, kw_only=True)
class RainbowConfig(OffPolicyConfig, runs_on_ray=True):
    updates: SomeUpdates = 4
    """Updates in each round."""
    batch_size: Count = 64
    """Transitions in each update."""
    buffer_size: Count = 100_000
    """Transitions that the replay buffer holds."""
    n_step: Count = 3
    """Rewards in each target."""
    prioritized: bool = True
    """Sample transitions by their errors."""
    priority_alpha: NonNegative = 0.5
    """How strongly priorities count."""
    epsilon_start: Fraction | None = None
    """The first chance of a random action; by default 0 with noisy layers, and 1 without."""
    epsilon_end: Fraction | None = None
    """The last one; by default 0 with noisy layers, and 0.05 without."""
    epsilon_env_steps: Count | None = None
    """Steps from the first to the last; by default 30% of the run."""
    policy: RainbowOptions = field(default_factory=RainbowOptions)

    @property
    def epsilons(self) -> tuple[float, float]:
        """The first and the last. A policy from `init_from` begins at the last."""
        end = 0.05 * (not self.policy.noisy) if self.epsilon_end is None else self.epsilon_end
        usual = 1.0 if self.starts_at_random and not self.policy.noisy else end
        return usual if self.epsilon_start is None else self.epsilon_start, end


def build(config: RainbowConfig, run_dir: Path) -> Task[OnlineRLContext]:
    env = config.make_env()
    policy = policy_for(env, RainbowPolicy, **config.policy_keywords())
    exploring = config.span(config.epsilon_env_steps, EXPLORING_SHARE)
    return Task(OnlineRLContext()).use(
        epsilon_greedy(*config.epsilons, **exploring),
        collecting(
            config, policy, env, steps=config.collect_steps, random_steps=config.random_steps
        ),
        *config.clipping(),
        *config.decay("learning_rate"),
        *for_each_group(policy, lambda each: replay_updates(config, each)),
        *reporting(config, policy, run_dir),
    )
