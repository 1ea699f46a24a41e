"""Distillation: a student acts, a teacher labels its steps, and the student learns the labels."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from rlweave import OnlineRLContext, Task
from rlweave.framework import ConfigError
from rlweave.framework.given import given_value
from rlweave.framework.options import Count, Natural
from rlweave.middleware import for_each_group, teacher_labeler
from rlweave.policies import BCOptions, BCPolicy, load_policy, policy_for
from rlweave.recipes.config.run import OffPolicyConfig, SomeUpdates
from rlweave.recipes.parts.common import collecting, replay_updates, reporting


@dataclass(frozen=True, kw_only=True)
class DistillConfig(OffPolicyConfig):
    _refused: ClassVar[tuple[str, ...]] = ("n_step", "prioritized", "reward_clip")
    teacher: str | None = None
    """The teacher's run folder, or a policy's file. Its environment is the default one."""
    num_envs: Count = 8
    """Environments to collect from."""
    updates: SomeUpdates = 4
    """Updates in each round."""
    random_steps: Natural = 0
    """Steps of random actions before learning starts."""
    buffer_size: Count = 100_000
    """Labelled steps that the buffer holds."""
    # As ppo's, so that it can go on from the student.
    policy: BCOptions = field(
        default_factory=lambda: BCOptions(hidden_sizes=(64, 64), initial_log_std=-1.0)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.n_step > 1 or self.prioritized or self.reward_clip:
            raise ConfigError(f"distill learns no rewards; leave out {', '.join(self._refused)}")

    def load_teacher(self) -> Any:
        if (teacher := given_value("teacher", self.teacher)) is None:
            raise ConfigError("no teacher is given; add --teacher with a trained run's folder")
        is_saved = isinstance(teacher, str | Path)
        return load_policy(teacher, device=self.device) if is_saved else teacher


def student(*spaces: Any, **options: Any) -> BCPolicy:
    """Labels have no noise, so a learned deviation would fall to nothing, and end exploring."""
    policy = BCPolicy(*spaces, **options)
    if policy.log_std is not None:
        policy.log_std.requires_grad_(False)
    return policy


def build(config: DistillConfig, run_dir: Path) -> Task[OnlineRLContext]:
    teacher, env = config.load_teacher(), config.make_env()
    policy = policy_for(env, student, **config.policy_keywords())
    return Task(OnlineRLContext()).use(
        collecting(
            config,
            policy,
            env,
            steps=config.collect_steps,
            random_steps=config.random_steps,
            before_step=teacher_labeler(teacher, env),
        ),
        *config.decay("learning_rate"),
        *for_each_group(policy, lambda each: replay_updates(config, each)),
        *reporting(config, policy, run_dir),
    )
