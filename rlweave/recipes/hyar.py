"""HyAR (Li et al., ICLR 2022): TD3 on a learned code for a choice and its parameters."""

from dataclasses import dataclass
from pathlib import Path

from rlweave import OnlineRLContext, Task, chain, every, linear, phase, phases
from rlweave.framework.options import Count, Natural, NonNegative, Size
from rlweave.middleware import collect_schedule, data_pusher
from rlweave.recipes.config.run import SomeUpdates
from rlweave.recipes.parts.common import collecting, reporting
from rlweave.recipes.parts.latent import (
    LatentConfig,
    latent_buffers,
    latent_td3,
    new_bounds,
    td3_updates,
    vae_updates,
    vae_warm_up,
)


@dataclass(frozen=True, kw_only=True)
class HyARConfig(LatentConfig):
    max_env_steps: Natural | None = 1_000_000
    """Stop at this total of transitions."""
    random_steps: Count = 150_000
    """Steps of random actions, for the VAE's warm-up."""
    vae_warmup_updates: Count = 5_000
    """Updates of the VAE before TD3 starts."""
    vae_batch_size: Size = 64
    """Transitions in each update of the VAE."""
    vae_updates: SomeUpdates = 1
    """Updates of the VAE each time that its turn comes."""
    vae_episodes: Count = 10
    """Episodes between two turns of the VAE."""
    vae_pause_episodes: Count = 1_000
    """TD3's first episodes, during which the VAE stays as it is."""
    noise_start: NonNegative = 1.0
    """The noise on latent actions when TD3 starts. It falls to --policy.exploration-noise."""
    noise_env_steps: Count = 30_000
    """Steps over which it falls."""


def build(config: HyARConfig, run_dir: Path) -> Task[OnlineRLContext]:
    env = config.make_env()
    policy, buffers = latent_td3(config, env), latent_buffers(config)
    replay, history = buffers[0], buffers[-1]
    noise = linear(
        config.noise_start if config.starts_at_random else config.policy.exploration_noise,
        config.policy.exploration_noise,
        env_steps=config.noise_env_steps,
        after=config.random_steps,
    )
    collect = chain(
        collect_schedule(exploration_noise=noise),
        collecting(
            config, policy, env, steps=config.collect_steps, random_steps=config.random_steps
        ),
        *config.clipping(),
        data_pusher(*buffers),
    )
    td3_turn = td3_updates(config, policy, replay)
    vae_turn = every(
        vae_updates(config, policy, history, config.vae_updates),
        new_bounds(config, policy, history),
        episodes=config.vae_episodes,
    )
    return Task(OnlineRLContext()).use(
        phases(
            phase(collect, env_steps=config.random_steps),
            *vae_warm_up(config, policy, history),
            phase(collect, td3_turn, episodes=config.vae_pause_episodes),
            phase(collect, td3_turn, vae_turn),
        ),
        *reporting(config, policy, run_dir),
    )
