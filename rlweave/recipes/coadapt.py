"""Learn a design and its control together (Luck, Ben Amor and Calandra, CoRL 2019)."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from rlweave import Task, every, phase, phases, repeat, when
from rlweave.data import ReplayBuffer, WeightedMix
from rlweave.envs.design import design_wrapper
from rlweave.framework import ConfigError, Middleware
from rlweave.framework.options import Count, Fraction, Natural, Size, Updates
from rlweave.middleware import (
    DesignContext,
    buffer_clearer,
    collector,
    data_fetcher,
    data_pusher,
    design_lister,
    design_optimizer,
    design_recorder,
    design_sampler,
    design_setter,
    evaluator,
    first_state_pusher,
    policy_restarter,
    trainer,
)
from rlweave.policies import SACOptions, SACPolicy, SwarmOptions
from rlweave.recipes.config.run import RunConfig
from rlweave.recipes.parts.common import saving

_PAPERS_SAC = SACOptions(
    hidden_sizes=(200, 200, 200),
    temperature=0.01,
    learn_temperature=False,
    max_grad_value=1.0,
    learning_rate=3e-4,
    tau=0.005,
)


@dataclass(frozen=True, kw_only=True)
class CoadaptConfig(RunConfig):
    _takes_memory = False
    _fixed: ClassVar[tuple[str, ...]] = (
        "fixed_designs",
        "buffer_size",
        "population_buffer_size",
        "n_step",
    )
    _refused: ClassVar[tuple[str, ...]] = ("vector",)
    max_env_steps: Natural | None = None
    """Stop at this total of transitions, if the last design has not ended the run before."""
    eval_env_steps: Count | None = None
    """Steps between interim evaluations. Each design is evaluated at its end in any case."""
    fixed_designs: tuple[tuple[float, ...], ...] = ()
    """The designs that come first; by default the centre of the bounds and four random ones."""
    fixed_episodes: Count = 300
    """Episodes for each of those."""
    further_designs: Count | None = 55
    """Optimised and random designs that then take turns; with None they go on without end."""
    further_episodes: Count = 100
    """Episodes for each of those."""
    population_episodes: Count = 3
    """How many of a design's episodes the population plays first, with no updates."""
    collect_steps: Count = 1_000
    """Steps in each environment between two rounds of updates; in the paper, one episode."""
    updates: Updates = 1_000
    """Updates of the individual in each round; 0 turns them off."""
    population_updates: Updates = 250
    """Updates of the population in each round; 0 turns them off."""
    population_delay: Natural = 3
    """Designs that pass before the population's updates begin."""
    population_share: Fraction = 0.1
    """The share of the individual's batches that comes from the population's buffer."""
    copy_population: bool = True
    """Start the individual from the population's networks at each design."""
    batch_size: Count = 256
    """Transitions in each update."""
    buffer_size: Count = 1_000_000
    """Transitions that the individual's buffer holds, and states that the first states' does."""
    population_buffer_size: Count = 10_000_000
    """Transitions that the population's buffer holds."""
    n_step: Count = 1
    """Rewards in each target."""
    search_states: Size = 32
    """First states over which a design's value is averaged."""
    swarm: SwarmOptions = field(default_factory=SwarmOptions)
    policy: SACOptions = field(default_factory=lambda: _PAPERS_SAC)

    def designed(self) -> Self:
        """This config, checked, with the wrapper that appends the design to each observation."""
        if self.vector != "separate":
            raise ConfigError("coadapt gives a design to each environment; use vector='separate'")
        if self.population_episodes >= min(self.fixed_episodes, self.further_episodes):
            raise ConfigError(
                f"population_episodes is {self.population_episodes}, which leaves the individual "
                "none; lower it, or raise fixed_episodes and further_episodes"
            )
        return self.merged({"wrappers": (*self.wrappers, design_wrapper())})


def build(config: CoadaptConfig, run_dir: Path) -> Task[DesignContext]:
    designed = config.designed()
    env, eval_env = designed.make_env(), designed.make_eval_env()
    space, seed = env.call("design_space")[0], config.seed
    individual, population = (
        SACPolicy(env.observation_space, env.action_space, **each.policy_keywords())
        for each in (config.merged({"seed": 2 * seed + k}) for k in range(2))
    )
    own = ReplayBuffer(config.buffer_size, n_step=config.n_step, seed=3 * seed)
    shared = ReplayBuffer(config.population_buffer_size, n_step=config.n_step, seed=3 * seed + 1)
    first_states = ReplayBuffer(config.buffer_size, seed=3 * seed + 2)

    restart = policy_restarter(individual, population if config.copy_population else None)
    begin = [design_setter(env, eval_env), restart, buffer_clearer(own)]
    store = [*config.clipping(), data_pusher(own, shared), first_state_pusher(first_states)]
    amount: dict[str, Any] = {"steps": config.collect_steps, "log_info": config.info_keys}
    watch = [collector(population, env, **amount), *store]
    learn = [collector(individual, env, **amount), *store]
    learn += update_rounds(config, individual, population, own, shared)
    goals: dict[str, Any] = {"stop_value": config.stop_value, "stop_success": config.stop_success}
    evaluate = evaluator(individual, eval_env, episodes=config.eval_episodes, **goals)
    record = design_recorder(run_dir)

    def in_turn(*proposers: Middleware, episodes: int) -> Middleware:
        stages = []
        for propose in proposers:
            stages += [
                phase(propose, *begin, iterations=1),
                phase(*watch, episodes=config.population_episodes),
                phase(*learn, episodes=episodes - config.population_episodes),
                phase(evaluate, record, iterations=1),
            ]
        return phases(*stages, cycle=True)

    fixed = config.fixed_designs or spread_designs(space, seed)
    search = {"states": config.search_states, "seed": seed, **config.swarm.to_dict()}
    optimize = design_optimizer(space, population, first_states, **search)
    first = in_turn(design_lister(space, fixed), episodes=config.fixed_episodes)
    further = in_turn(optimize, design_sampler(space, seed=seed), episodes=config.further_episodes)
    total = len(fixed) + (config.further_designs or math.inf)
    interim = evaluator(individual, eval_env, episodes=config.eval_episodes, chooses_best=False)
    designs = phases(
        phase(first, until=lambda ctx: len(ctx.designs) >= len(fixed)),
        phase(further, until=lambda ctx: len(ctx.designs) >= total),
    )
    return Task(DesignContext()).use(
        *config.decay("learning_rate", "critic_learning_rate"),
        config.under_curriculum(env, designs),
        *([every(interim, **config.period("eval"))] if config.period("eval") else []),
        *saving(config, run_dir, policies=[individual, population]),
    )


def update_rounds(
    config: CoadaptConfig, individual: Any, population: Any, own: Any, shared: Any
) -> list[Middleware]:
    """A round for the individual, on a mix of both buffers, and then one for the population."""
    shares = {"own": 1 - config.population_share, "shared": config.population_share}
    mix = WeightedMix({"own": own, "shared": shared}, shares)
    one = data_fetcher(mix, config.batch_size), trainer(individual, name="individual")
    other = data_fetcher(shared, config.batch_size), trainer(population, name="population")
    return [
        repeat(*one, times=config.updates),
        when(
            lambda ctx: len(ctx.designs) >= config.population_delay,
            repeat(*other, times=config.population_updates),
        ),
    ]


def spread_designs(space: Any, seed: int) -> Any:
    """The centre of the bounds, and four random designs."""
    others = np.random.default_rng([seed, 22]).uniform(space.low, space.high, (4, *space.shape))
    return [(space.low + space.high) / 2, *others]
