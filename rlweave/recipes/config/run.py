"""The settings of a run: small groups, put together into flat configs."""

import math
import sys
import warnings
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, ClassVar

from rlweave.envs import EnvManager
from rlweave.framework import ConfigError, EnvError, Middleware, RlweaveWarning, Task, linear
from rlweave.framework.declare import walk
from rlweave.framework.given import given_value
from rlweave.framework.options import (
    Count,
    Fraction,
    Natural,
    NonNegative,
    Options,
    Positive,
    Range,
)
from rlweave.middleware import reward_clipper, train_schedule
from rlweave.middleware.evaluate import EVAL_SEED_OFFSET
from rlweave.policies import PolicyOptions
from rlweave.recipes.config.curriculum import CurriculumOptions
from rlweave.recipes.config.env import EnvOptions

SomeUpdates = Annotated[int, Range("at least 1 and at most 10,000,000 updates", 1, 10**7)]
_ENDLESS_SPAN = 1_000_000  # what exploration takes for the length of a run that has no limit


@dataclass(frozen=True, kw_only=True)
class ComputeOptions(Options):
    compile: bool | None = None
    """Compile the whole update, or with --no-compile do not. By default, where that saves time."""
    device: str = "cpu"
    """Where the networks live, such as cpu or cuda."""
    threads: Count = 1
    """Threads for torch."""


@dataclass(frozen=True, kw_only=True)
class RayOptions(Options):
    _runs_on_ray: ClassVar[bool] = False
    workers: Natural = 0
    """Ray workers to collect on, for the recipes that can; 0 collects in this process."""
    remote_eval: bool = False
    """Evaluate on a Ray worker, while training goes on."""
    ray_address: str | None = None
    """HOST:PORT of a Ray cluster, or auto. Without one, a local cluster starts."""
    worker_cpus: Positive = 1.0
    """CPUs that each Ray worker reserves; it may be a fraction of one."""
    worker_timeout: Positive = 600.0
    """Seconds that a Ray worker may take to start, or to answer."""

    def __init_subclass__(cls, *, runs_on_ray: bool = False) -> None:
        # Not inherited: a recipe that borrows another's settings has a pipeline of its own.
        cls._runs_on_ray = runs_on_ray

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.workers or self.remote_eval) and not self._runs_on_ray:
            raise ConfigError(
                "this recipe runs in one process; leave out workers and remote_eval. To step its "
                "environments in parallel, use env_workers"
            )

    def ray_keywords(self) -> dict[str, Any]:
        cluster = {"address": self.ray_address, "timeout": self.worker_timeout}
        return {"cpus": self.worker_cpus, **cluster}


@dataclass(frozen=True, kw_only=True)
class EvalOptions(EnvOptions):
    eval_episodes: Count = 10
    """Episodes in each evaluation."""
    eval_envs: Count = 10
    """The most environments to evaluate in."""
    stop_value: float | None = None
    """Stop once an evaluation reaches this mean return."""
    stop_success: Fraction | None = None
    """Stop once an evaluation reaches this rate of info["is_success"] or info["success"]."""
    eval_in_place: bool = False
    """Evaluate a tensor simulator in the training environments, and build no second one."""
    opponent: str | None = None
    """In a game, whom evaluations are against: random, self, a run's folder or module:function."""

    def rival(self) -> Any:
        """The evaluator's `opponent`."""
        return given_value("opponent", self.opponent)

    def spare_env(self) -> EnvManager | None:
        """The environments to evaluate in, or `None` if those must be the training ones."""
        if self.vector != "tensor":
            if self.eval_in_place:
                raise ConfigError("eval_in_place is for vector='tensor'; leave it out")
            return self.make_eval_env()
        if self.eval_in_place or "isaaclab" in sys.modules:  # a second try could end the first
            return None
        try:
            return self.make_eval_env()
        except EnvError as error:
            message = f"evaluations will use the training environments, as a second {error}"
            warnings.warn(message, RlweaveWarning, stacklevel=2)
            return None

    def make_eval_env(self) -> EnvManager:
        """The environments to evaluate in."""
        return self.make_env(**self.eval_env_keywords())

    def eval_env_keywords(self) -> dict[str, Any]:
        num_envs = min(self.eval_envs, self.eval_episodes)
        return {"num_envs": num_envs, "seed": self.seed + EVAL_SEED_OFFSET}


@dataclass(frozen=True, kw_only=True)
class SequenceOptions(Options):
    sequences: Count = 32
    """With a memory, sequences in each update, in place of batch_size transitions."""
    sequence_length: Count = 32
    """The steps of each that are learned from."""
    burn_in: Natural = 8
    """Steps before those, which only warm the memory up."""

    def sampling(self, policy: Any) -> dict[str, Any]:
        """The keywords of `data_fetcher` that say how much it samples for this policy."""
        config: Any = self
        if not (config.policy.has_memory or getattr(policy, "state_size", 0)):
            return {"batch_size": config.batch_size}
        lengths = {"sequence_length": self.sequence_length, "burn_in": self.burn_in}
        return {"batch_size": self.sequences, **lengths}


@dataclass(frozen=True, kw_only=True)
class SavingOptions(Options):
    keep_checkpoints: Count = 2
    """How many full checkpoints to keep."""
    snapshots: bool = False
    """Also keep the policy of every checkpoint."""
    wandb_project: str | None = None
    """Log to this Weights & Biases project too."""


@dataclass(frozen=True, kw_only=True)
class RecipeConfig(SavingOptions, RayOptions, ComputeOptions, EvalOptions):
    """What every recipe's config has, whether it collects or not."""

    unit: ClassVar[str]  # what its periods count
    # Each class lists its own. Settings that give the saved state its meaning:
    _fixed: ClassVar[tuple[str, ...]] = tuple(
        name
        for name in (*(each.name for each in fields(EnvOptions)), "edit", "opponent")
        if name not in ("env_workers", "env_timeout", "env_restart")
    )
    # And settings that the recipe has only by inheritance, and refuses:
    _refused: ClassVar[tuple[str, ...]] = ()
    _takes_memory: ClassVar[bool] = True
    max_train_iters: Natural | None = None
    """Stop at this total of updates."""
    decay_to: Fraction = 0.05
    """The share of the learning rate that is left once it has fallen; 1 keeps it constant."""
    init_from: str | None = None
    """Start from the networks and normaliser of this run folder's latest policy, or this file's."""
    edit: str | None = None
    """module:function, which is given the Task to change before it runs, as by task.insert."""
    policy: PolicyOptions = field(default_factory=PolicyOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.policy.has_memory and not self._takes_memory:
            raise ConfigError(
                f"{type(self).__name__.removesuffix('Config')} takes no memory; leave out "
                "policy.lstm_size and policy.gru_size, or use ppo, dqn, sac, td3 or bc"
            )

    @classmethod
    def _listed(cls, attribute: str) -> list[str]:
        return [name for base in cls.__mro__[::-1] for name in vars(base).get(attribute, ())]

    def fixed_settings(self) -> dict[str, Any]:
        """The settings that a resumed run must keep."""
        settings = {name: getattr(self, name) for name in self._listed("_fixed")}
        switches = ("normalize_observations", "normalize_values")
        return settings | {f"policy.{name}": getattr(self.policy, name, None) for name in switches}

    def limits(self) -> dict[str, Any]:
        """The keywords of `Task.run`."""
        return {"max_train_iters": self.max_train_iters}

    def period(self, part: str) -> dict[str, Any]:
        """How often "eval", "log" or "checkpoint" is due, as keywords; empty for never."""
        length = getattr(self, f"{part}_{self.unit}")
        return {self.unit: length} if length else {}

    def policy_keywords(self) -> dict[str, Any]:
        return self.learner_keywords() | self.policy.to_dict()

    def learner_keywords(self) -> dict[str, Any]:
        """Those that any `Learner` takes."""
        return {"seed": self.seed, "device": self.device, "compile": bool(self.compile)}

    def planned_updates(self) -> float:
        """About how many the run will make."""
        return math.inf if self.max_train_iters is None else self.max_train_iters

    def _limit(self) -> dict[str, int]:
        """The limit that schedules follow: that in the run's own unit, or else that of updates."""
        for unit in (self.unit, "train_iters"):
            if total := getattr(self, f"max_{unit}"):
                return {unit: total}
        return {}

    def span(self, length: int | None, share: float = 1.0) -> dict[str, Any]:
        """A schedule's length, as a keyword: the given one, or else this share of the run."""
        if length:
            return {self.unit: length}
        whole = self._limit() or {self.unit: _ENDLESS_SPAN}
        return {unit: math.ceil(share * total) for unit, total in whole.items()}

    def decay(self, *names: str) -> list[Middleware]:
        """The schedule that lowers these options of the policy, unless the run has no end."""
        length = getattr(self, f"decay_{self.unit}")
        if self.decay_to == 1 or not (length or self._limit()):
            return []
        starts = {name: getattr(self.policy, name) for name in names}
        schedules = {
            name: linear(start, start * self.decay_to, **self.span(length))
            for name, start in starts.items()
            if start is not None
        }
        return [train_schedule(**schedules)]


@dataclass(frozen=True, kw_only=True)
class RunConfig(CurriculumOptions, RecipeConfig):
    """A run that collects, and counts its environments' steps."""

    unit: ClassVar[str] = "env_steps"
    _fixed: ClassVar[tuple[str, ...]] = ("num_envs", "workers", "reward_clip", "self_play")
    max_env_steps: Natural | None = 100_000
    """Stop at this total of transitions."""
    num_envs: Count = 1
    """Environments to collect from."""
    reward_clip: Positive | None = None
    """Clip the rewards that are learned from to this size."""
    decay_env_steps: Count | None = None
    """Steps over which the learning rate (and PPO's clip range) falls; by default the whole run."""
    eval_env_steps: Count | None = 10_000
    """Steps between evaluations; None turns them off."""
    log_env_steps: Count = 1_000
    """Steps between rows of the log."""
    checkpoint_env_steps: Count = 50_000
    """Steps between checkpoints."""
    info_keys: tuple[str, ...] = ()
    """Entries of the training environments' info to log. a.b is a nested one."""
    init_random: bool = False
    """With init_from, explore at first as a new policy would: by random actions, if it has any."""
    self_play: bool = False
    """In a game, play a share of the games against a pool of the policy's past selves."""
    self_play_pool: Count = 20
    """The most past selves to keep. They span the whole run."""
    self_play_share: Fraction = 0.5
    """Of the games, those against a past self. In the others the policy plays all seats."""

    @property
    def starts_at_random(self) -> bool:
        """If not, the policy has been trained before, and it acts during the warm-up too."""
        return self.init_from is None or self.init_random

    def make_env(self, num_envs: int | None = None, *, seed: int | None = None) -> EnvManager:
        """The training environments or, with arguments, others of the same kind."""
        if self.vector == "tensor" and self.workers:
            raise ConfigError("a tensor simulator runs beside its learner; leave out workers")
        env = super().make_env(num_envs or self.num_envs, seed=seed)
        if num_envs is None and env.device is not None and env.num_envs != self.num_envs:
            raise ConfigError(
                f"{self.env} has {env.num_envs} environments, and num_envs is {self.num_envs}; "
                "set num_envs to that, or give the factory a `num_envs` parameter"
            )
        return env

    def limits(self) -> dict[str, Any]:
        return {"max_env_steps": self.max_env_steps, **super().limits()}

    def planned_updates(self) -> float:
        steps = math.inf if self.max_env_steps is None else self.max_env_steps
        if hasattr(self, "updates"):
            per_step = self.updates / (getattr(self, "collect_steps", 1) * self.num_envs)
        else:
            per_step = getattr(self, "epochs", 1) / getattr(self, "batch_size", math.inf)
        return min(per_step and steps * per_step, super().planned_updates())

    def worker_keywords(self) -> dict[str, Any]:
        sizes = {"workers": self.workers, "num_envs": self.num_envs, "seed": self.seed}
        return sizes | self.ray_keywords()

    def require_followed(self, task: Task[Any]) -> None:
        """Refuse a pipeline whose collector would ignore `info_keys` or the curriculum."""
        if self.info_keys and "info_log" not in task.objects:
            raise ConfigError(
                "this recipe ignores info_keys; build its collector with collecting(config, …), "
                "or give it log_info=config.info_keys"
            )
        if self.self_play and not any(x.name == "self_player" for x in walk(task.steps)):
            raise ConfigError(
                "this recipe ignores self_play; build its collector with collecting(config, …), "
                "or give it before_step=self_player(policy, env)"
            )
        if self.curriculum and not any("env_parameters" in x.writes for x in walk(task.steps)):
            raise ConfigError(
                "this recipe ignores the curriculum; build its collector with collecting(config, "
                "…), or pass it through config.under_curriculum(env, …)"
            )

    def clipping(self) -> list[Middleware]:
        """The reward clipper, if one is asked for."""
        return [reward_clipper(self.reward_clip)] if self.reward_clip else []


@dataclass(frozen=True, kw_only=True)
class OffPolicyConfig(SequenceOptions, RunConfig):
    _fixed: ClassVar[tuple[str, ...]] = ("buffer_size", "n_step", "prioritized", "priority_alpha")
    collect_steps: Count = 8
    """Steps in each environment between two rounds of updates."""
    updates: SomeUpdates = 8
    """Updates in each round."""
    batch_size: Count = 256
    """Transitions in each update."""
    random_steps: Natural = 1_000
    """Steps of random actions before learning starts."""
    buffer_size: Count = 1_000_000
    """Transitions that the replay buffer holds."""
    n_step: Count = 1
    """Rewards in each target."""
    prioritized: bool = False
    """Sample transitions by their errors."""
    priority_alpha: NonNegative = 0.6
    """How strongly priorities count."""
    priority_beta: Fraction = 0.4
    """The first exponent of the importance weights."""
    priority_beta_env_steps: Count | None = None
    """Steps over which that exponent rises to 1; by default the whole run."""
    asynchronous: bool = True
    """Workers collect while the learner trains. Without this, a run repeats exactly."""
    max_lag: Natural | None = None
    """The most rounds that a worker's weights may be behind; by default twice the workers."""

    def worker_keywords(self) -> dict[str, Any]:
        timing = {"asynchronous": self.asynchronous, "max_lag": self.max_lag}
        return super().worker_keywords() | timing
