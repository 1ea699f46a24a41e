"""What recipes share: the settings of any run, and the parts of a pipeline that follow them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from rlweave.data import PrioritizedReplayBuffer, ReplayBuffer
from rlweave.envs import EnvManager, make_env
from rlweave.envs.make import Vectorizer
from rlweave.framework import ConfigError, Middleware, every, linear, repeat
from rlweave.framework.options import Count, Fraction, Natural, NonNegative, Options, Positive
from rlweave.middleware import (
    checkpointer,
    collector,
    data_fetcher,
    data_pusher,
    evaluator,
    logger,
    remote_collector,
    remote_evaluator,
    reward_clipper,
    train_schedule,
    trainer,
    wandb_sink,
)
from rlweave.middleware.evaluate import EVAL_SEED_OFFSET
from rlweave.policies import PolicyOptions


@dataclass(frozen=True, kw_only=True)
class RunConfig(Options):
    unit: ClassVar[str] = "env_steps"  # what its limit and its periods count
    _runs_on_ray: ClassVar[bool] = False
    env: str
    """A Gymnasium id, or module:Id for one that your module registers."""
    seed: Natural = 0
    """Seeds the environments, the weights and all sampling."""
    max_env_steps: Natural | None = 100_000
    """Stop at this total of transitions. No schedule depends on it."""
    max_train_iters: Natural | None = None
    """Stop at this total of updates."""
    stop_value: float | None = None
    """Stop once an evaluation reaches this mean return."""
    stop_success: Fraction | None = None
    """Stop once an evaluation reaches this rate of info["is_success"]."""
    num_envs: Count = 1
    """Environments to collect from."""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """Keywords for the environment, laid over the preset's: key=value …, or one JSON object."""
    wrappers: tuple[str, ...] = ()
    """Wrappers, inner first, such as 'FrameStackObservation(4)' or 'module:Name'."""
    vector: Vectorizer = "separate"
    """Separate environments, Gymnasium's native vector version, or EnvPool's."""
    env_workers: Natural = 0
    """Processes to step the environments in; 0 uses this one."""
    env_timeout: Positive | None = 120.0
    """Seconds that one of those may take to answer."""
    env_restart: bool = False
    """Replace one that fails, and count its episodes as truncated."""
    mask_key: str | None = "action_mask"
    """The observation key or info key of the action mask; None ignores masks."""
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
    reward_clip: Positive | None = None
    """Clip the rewards that are learned from to this size."""
    decay_env_steps: Count | None = None
    """Lower the learning rate (and PPO's clip range) in a straight line over this many steps."""
    decay_to: Fraction = 0.0
    """The share that is left after that."""
    compile: bool = False
    """Compile the whole update."""
    device: str = "cpu"
    """Where the networks live, such as cpu or cuda."""
    threads: Count = 1
    """Threads for torch."""
    eval_env_steps: Count | None = 10_000
    """Steps between evaluations; None turns them off."""
    eval_episodes: Count = 10
    """Episodes in each evaluation."""
    eval_envs: Count = 10
    """The most environments to evaluate in."""
    log_env_steps: Count = 1_000
    """Steps between rows of the log."""
    checkpoint_env_steps: Count = 50_000
    """Steps between checkpoints."""
    keep_checkpoints: Count = 2
    """How many full checkpoints to keep."""
    snapshots: bool = False
    """Also keep the policy of every checkpoint."""
    wandb_project: str | None = None
    """Log to this Weights & Biases project too."""
    policy: PolicyOptions = field(default_factory=PolicyOptions)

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

    def make_env(self, num_envs: int | None = None, *, seed: int | None = None) -> EnvManager:
        """The training environments or, with arguments, others of the same kind."""
        return make_env(
            self.env,
            num_envs or self.num_envs,
            seed=self.seed if seed is None else seed,
            env_kwargs=self.env_kwargs,
            wrappers=self.wrappers,
            vector=self.vector,
            workers=min(self.env_workers, num_envs or self.env_workers),
            timeout=self.env_timeout,
            restart=self.env_restart,
            mask_key=self.mask_key,
        )

    def make_eval_env(self) -> EnvManager:
        """The environments to evaluate in."""
        return self.make_env(**self.eval_env_keywords())

    def eval_env_keywords(self) -> dict[str, Any]:
        num_envs = min(self.eval_envs, self.eval_episodes)
        return {"num_envs": num_envs, "seed": self.seed + EVAL_SEED_OFFSET}

    def period(self, part: str) -> dict[str, Any]:
        """How often "eval", "log" or "checkpoint" is due, as keywords; empty for never."""
        length = getattr(self, f"{part}_{self.unit}")
        return {self.unit: length} if length else {}

    def ray_keywords(self) -> dict[str, Any]:
        cluster = {"address": self.ray_address, "timeout": self.worker_timeout}
        return {"cpus": self.worker_cpus, **cluster}

    def worker_keywords(self) -> dict[str, Any]:
        sizes = {"workers": self.workers, "num_envs": self.num_envs, "seed": self.seed}
        return sizes | self.ray_keywords()

    def policy_keywords(self) -> dict[str, Any]:
        run = {"seed": self.seed, "device": self.device, "compile": self.compile}
        return run | self.policy.to_dict()

    def clipping(self) -> list[Middleware]:
        """The reward clipper, if one is asked for."""
        return [reward_clipper(self.reward_clip)] if self.reward_clip else []

    def decay(self, *names: str) -> list[Middleware]:
        """The schedule that lowers these options of the policy, if one is asked for."""
        if self.decay_env_steps is None:
            return []
        starts = {name: getattr(self.policy, name) for name in names}
        schedules = {
            name: linear(start, start * self.decay_to, env_steps=self.decay_env_steps)
            for name, start in starts.items()
            if start is not None
        }
        return [train_schedule(**schedules)]


@dataclass(frozen=True, kw_only=True)
class OffPolicyConfig(RunConfig):
    collect_steps: Count = 8
    """Steps in each environment between two rounds of updates."""
    updates: Count = 8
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
    priority_beta_env_steps: Count = 100_000
    """Steps over which that exponent rises to 1."""
    asynchronous: bool = True
    """Workers collect while the learner trains. Without this, a run repeats exactly."""
    max_lag: Natural | None = None
    """The most rounds that a worker's weights may be behind; by default twice the workers."""

    def worker_keywords(self) -> dict[str, Any]:
        timing = {"asynchronous": self.asynchronous, "max_lag": self.max_lag}
        return super().worker_keywords() | timing


def collecting(config: RunConfig, policy: Any, env: EnvManager, **amount: Any) -> Middleware:
    """The collector, here or on Ray workers. Either gives an iteration the same amount."""
    if not config.workers:
        return collector(policy, env, **amount)
    env.close()  # the workers build their own
    return remote_collector(policy, config.make_env, **amount, **config.worker_keywords())


def replay_buffer(config: OffPolicyConfig) -> ReplayBuffer:
    """A new buffer, prioritised if that is asked for."""
    shared = {"n_step": config.n_step, "seed": config.seed}
    if config.prioritized:
        return PrioritizedReplayBuffer(config.buffer_size, alpha=config.priority_alpha, **shared)
    return ReplayBuffer(config.buffer_size, **shared)


def replay_fetcher(config: OffPolicyConfig, buffer: Any) -> Middleware:
    """Sample from `buffer`, once it holds the random steps and a batch."""
    beta = None
    if config.prioritized:
        beta = linear(config.priority_beta, 1.0, env_steps=config.priority_beta_env_steps)
    least = max(config.batch_size, min(config.random_steps, config.buffer_size))
    return data_fetcher(buffer, config.batch_size, min_size=least, beta=beta)


def replay_updates(config: OffPolicyConfig, policy: Any) -> list[Middleware]:
    """Push what was collected into a new buffer, then run a round of updates from it."""
    buffer = replay_buffer(config)
    updates = repeat(replay_fetcher(config, buffer), trainer(policy), times=config.updates)
    return [data_pusher(buffer), updates]


def reporting(
    config: RunConfig,
    policy: Any,
    run_dir: Path,
    *,
    chooses_best: bool = True,
    save_when: Callable[[Any], bool] | None = None,
) -> list[Middleware]:
    """The evaluator, the logger and the checkpointer."""
    goals: dict[str, Any] = {"stop_value": config.stop_value, "stop_success": config.stop_success}
    if not config.period("eval"):
        for name in (name for name, goal in goals.items() if goal is not None):
            raise ConfigError(f"{name} needs evaluations; set eval_{config.unit} too")
        return saving(config, run_dir, save_when=save_when)
    goals["chooses_best"] = chooses_best
    if config.remote_eval:
        goals |= config.eval_env_keywords() | config.period("eval") | config.ray_keywords()
        evaluate = remote_evaluator(policy, config.make_env, episodes=config.eval_episodes, **goals)
    else:
        evaluate = evaluator(policy, config.make_eval_env(), episodes=config.eval_episodes, **goals)
        evaluate = every(evaluate, **config.period("eval"))
    return [evaluate, *saving(config, run_dir, save_when=save_when)]


def saving(
    config: RunConfig, run_dir: Path, *, save_when: Callable[[Any], bool] | None = None
) -> list[Middleware]:
    """The logger and the checkpointer."""
    sinks = []
    if config.wandb_project:
        sinks.append(wandb_sink(run_dir, project=config.wandb_project, config=config.to_dict()))
    return [
        logger(run_dir, **config.period("log"), sinks=sinks),
        checkpointer(
            run_dir,
            **config.period("checkpoint"),
            when=save_when,
            keep=config.keep_checkpoints,
            snapshots=config.snapshots,
        ),
    ]
