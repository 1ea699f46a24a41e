"""The stage of `trex` and `trex-sac` that learns the reward."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from rlweave import OfflineRLContext, Task, phase, repeat, when
from rlweave.data import Demonstrations, SnippetPairs
from rlweave.envs import EnvManager
from rlweave.framework import ConfigError, Middleware, Phase
from rlweave.framework.options import Count, Fraction, Size
from rlweave.middleware import (
    data_fetcher,
    pair_evaluator,
    return_correlator,
    reward_saver,
    subtask,
    trainer,
)
from rlweave.policies import Policy, RewardEnsemble, RewardOptions
from rlweave.recipes.config.offline import DatasetOptions
from rlweave.recipes.config.run import RunConfig
from rlweave.recipes.parts.common import reporting


@dataclass(frozen=True, kw_only=True)
class RankingConfig(DatasetOptions, RunConfig):
    _fixed: ClassVar[tuple[str, ...]] = (
        "reward_total_updates",
        "reward_updates",
        "pairs",
        "min_snippet_steps",
        "max_snippet_steps",
        "ordered_snippets",
        "whole_episodes",
        "past_ends",
        "holdout_share",
    )
    _refused: ClassVar[tuple[str, ...]] = ("stop_value", "stop_success")
    reward_total_updates: Count = 10_000
    """Updates of the reward, before the policy starts."""
    reward_updates: Count = 100
    """Those in one iteration, after which the reward is scored."""
    reward_batch_size: Size = 64
    """Pairs in each of them, for each member."""
    pairs: Count = 10_000
    """Pairs of snippets that are drawn for each member."""
    min_snippet_steps: Count = 40
    """The shortest snippet, unless an episode is shorter still."""
    max_snippet_steps: Count = 50
    """The longest snippet."""
    ordered_snippets: bool = False
    """The better snippet starts no earlier in its episode than the worse one."""
    whole_episodes: bool = False
    """Compare whole episodes, not snippets."""
    past_ends: bool = True
    """Snippets may run past a termination, so that the ranking says if ending is good or bad."""
    holdout_share: Fraction = 0.2
    """The share of the episodes that is kept back to score the reward; 0 keeps none."""
    reward: RewardOptions = field(default_factory=RewardOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stop_value is not None or self.stop_success is not None:
            raise ConfigError(
                "a stop value would let the environment's reward choose the final policy; leave "
                "it out, and set max_env_steps"
            )

    def fixed_settings(self) -> dict[str, Any]:
        return super().fixed_settings() | {"dataset": self._dataset_digest()}

    def snippet_pairs(self, episodes: Demonstrations, members: int = 1) -> SnippetPairs:
        lengths = None if self.whole_episodes else (self.min_snippet_steps, self.max_snippet_steps)
        how: dict[str, Any] = {"ordered": self.ordered_snippets, "seed": self.seed}
        how["past_ends"] = self.past_ends
        return SnippetPairs(episodes, self.pairs, members=members, lengths=lengths, **how)


def reward_learning(
    config: RankingConfig, env: EnvManager, run_dir: Path
) -> tuple[RewardEnsemble, Phase]:
    """A new reward, and the phase that trains and saves it in a task of its own."""
    shown = config.demonstrations(env)
    shown.require_fit(env)
    share = config.holdout_share
    training, held_out = shown.split(share) if share else (shown, None)
    run = config.learner_keywords()
    # Either of these gives the reward's zero a meaning.
    run["centered"] = not (config.whole_episodes or config.reward.magnitude_weight)
    reward = RewardEnsemble(
        env.observation_space, env.action_space, **run | config.reward.to_dict()
    )
    pairs = config.snippet_pairs(training, config.reward.members)
    reward.fit_normalizer(pairs.obs)
    total, most = config.reward_total_updates, config.reward_updates
    task = Task(OfflineRLContext()).use(
        repeat(
            data_fetcher(pairs, config.reward_batch_size, min_size=1),
            trainer(reward, name="reward"),
            times=lambda ctx: min(most, total - ctx.train_iter),
        ),
        *([pair_evaluator(reward, config.snippet_pairs(held_out))] if held_out else []),
        return_correlator(reward, shown),
        when(lambda ctx: ctx.train_iter == total, reward_saver(reward, run_dir / "reward.pt")),
    )
    return reward, phase(subtask(task, name="reward_task"), iterations=-(-total // most))


def blind_reporting(config: RankingConfig, policy: Policy, run_dir: Path) -> list[Middleware]:
    """True returns are logged, but choose no policy. Every fifth round of the reward is saved."""
    return reporting(
        config,
        policy,
        run_dir,
        chooses_best=False,
        save_when=lambda ctx: not ctx.env_step and ctx.iteration % 5 == 4,
    )
