"""DQN: ε-greedy collection into a replay buffer, for Discrete actions."""

from dataclasses import dataclass, field
from pathlib import Path

from rlweave import OnlineRLContext, Task
from rlweave.framework.options import Count, Fraction
from rlweave.middleware import epsilon_greedy, for_each_group
from rlweave.middleware.schedule import EXPLORING_SHARE
from rlweave.policies import DQNOptions, DQNPolicy, policy_for
from rlweave.recipes.config.run import OffPolicyConfig, SomeUpdates
from rlweave.recipes.parts.common import collecting, replay_updates, reporting


@dataclass(frozen=True, kw_only=True)
class DQNConfig(OffPolicyConfig, runs_on_ray=True):
    updates: SomeUpdates = 4
    """Updates in each round."""
    batch_size: Count = 64
    """Transitions in each update."""
    buffer_size: Count = 100_000
    """Transitions that the replay buffer holds."""
    n_step: Count = 3
    """Rewards in each target."""
    epsilon_start: Fraction = 1.0
    """The first chance of a random action."""
    epsilon_end: Fraction = 0.05
    """The last one."""
    epsilon_env_steps: Count | None = None
    """Steps from the first to the last; by default 30% of the run."""
    policy: DQNOptions = field(default_factory=DQNOptions)

    @property
    def first_epsilon(self) -> float:
        """A policy from `init_from` does not begin with nothing but random actions."""
        is_wasted = self.epsilon_start == 1 and not self.starts_at_random
        return self.epsilon_end if is_wasted else self.epsilon_start


def build(config: DQNConfig, run_dir: Path) -> Task[OnlineRLContext]:
    env = config.make_env()
    policy = policy_for(env, DQNPolicy, **config.policy_keywords())
    exploring = config.span(config.epsilon_env_steps, EXPLORING_SHARE)
    return Task(OnlineRLContext()).use(
        epsilon_greedy(config.first_epsilon, config.epsilon_end, **exploring),
        collecting(
            config, policy, env, steps=config.collect_steps, random_steps=config.random_steps
        ),
        *config.clipping(),
        *config.decay("learning_rate"),
        *for_each_group(policy, lambda each: replay_updates(config, each)),
        *reporting(config, policy, run_dir),
    )
