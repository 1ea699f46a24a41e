"""TD3 in an action space that a VAE learns: HyAR (Li et al., ICLR 2022) for Box actions alone."""

from dataclasses import dataclass, field
from pathlib import Path

from rlweave import OnlineRLContext, Task, chain, every, phase, phases
from rlweave.data import ReplayBuffer, WeightedMix
from rlweave.framework.options import Count, Size
from rlweave.middleware import data_pusher
from rlweave.policies import LatentActionOptions, TD3Options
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

_TD3 = TD3Options(target_noise=0.1, exploration_noise=0.0)
_VAE = LatentActionOptions(
    squash=True, action_weight=1.0, kl_weight=0.06, dynamics_weight=0.01, action_noise=0.1
)


@dataclass(frozen=True, kw_only=True)
class TD3VAEConfig(LatentConfig):
    collect_steps: Count = 256
    """Steps in each environment between two rounds of updates."""
    updates: SomeUpdates = 256
    """Updates of TD3 in each round."""
    vae_period: Size = 1
    """Rounds between two turns of the VAE."""
    policy: TD3Options = field(default_factory=lambda: _TD3)
    vae: LatentActionOptions = field(default_factory=lambda: _VAE)


def build(config: TD3VAEConfig, run_dir: Path) -> Task[OnlineRLContext]:
    env = config.make_env()
    policy, buffers = latent_td3(config, env), latent_buffers(config)
    replay, history = buffers[0], buffers[-1]
    # It has room for just the steps between two turns of the VAE, so each turn sees new ones.
    recent = ReplayBuffer(config.vae_period * config.collect_steps * env.num_envs, seed=config.seed)
    halves = WeightedMix({"history": history, "recent": recent}, {"history": 1, "recent": 1})
    collect = chain(
        collecting(
            config, policy, env, steps=config.collect_steps, random_steps=config.random_steps
        ),
        *config.clipping(),
        data_pusher(*buffers, recent),
    )
    vae_turn = every(
        vae_updates(config, policy, halves, config.vae_updates),
        new_bounds(config, policy, history),
        iterations=config.vae_period,
    )
    return Task(OnlineRLContext()).use(
        phases(
            phase(collect, env_steps=config.random_steps),
            *vae_warm_up(config, policy, history),
            phase(collect, td3_updates(config, policy, replay), vae_turn),
        ),
        *reporting(config, policy, run_dir),
    )
