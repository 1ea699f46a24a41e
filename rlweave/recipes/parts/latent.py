"""What `td3-vae` and `hyar` share: their settings, and the stages of their pipelines."""

import math
from dataclasses import dataclass, field

from rlweave.data import ReplayBuffer, WeightedMix
from rlweave.envs import EnvManager
from rlweave.framework import Middleware, Phase, chain, phase, repeat
from rlweave.framework.options import Count, Size
from rlweave.middleware import data_fetcher, latent_bounds_fitter, latent_relabeler, trainer
from rlweave.policies import (
    LatentActionOptions,
    LatentActionPolicy,
    TD3Options,
    TD3Policy,
    latent_space,
)
from rlweave.recipes.config.run import OffPolicyConfig, SomeUpdates
from rlweave.recipes.parts.common import replay_buffer, replay_fetcher


@dataclass(frozen=True, kw_only=True)
class LatentConfig(OffPolicyConfig):
    _takes_memory = False
    batch_size: Count = 128
    """Transitions in each update of TD3."""
    random_steps: Count = 10_000
    """Steps of random actions, for the VAE's warm-up."""
    vae_warmup_updates: Count = 10_000
    """Updates of the VAE before TD3 starts."""
    vae_updates: SomeUpdates = 10
    """Updates of the VAE each time that its turn comes."""
    vae_batch_size: Size = 128
    """Transitions in each update of the VAE."""
    bounds_samples: Size = 5_000
    """Transitions that are encoded to find the latent bounds."""
    policy: TD3Options = field(default_factory=lambda: TD3Options(target_noise=0.1))
    vae: LatentActionOptions = field(default_factory=LatentActionOptions)


def latent_td3(config: LatentConfig, env: EnvManager) -> LatentActionPolicy:
    """The stock TD3 on the latent space, inside the policy that decodes its actions."""
    space = latent_space(
        env.action_space,
        latent_size=config.vae.latent_size,
        embedding_size=config.vae.embedding_size,
    )
    td3 = TD3Policy(env.observation_space, space, **config.policy_keywords())
    keywords = config.learner_keywords() | config.vae.to_dict()
    return LatentActionPolicy(td3, env.action_space, **keywords)


def latent_buffers(config: LatentConfig) -> list[ReplayBuffer]:
    """TD3's buffer and, last, the VAE's history: the same one, if it gives plain single steps."""
    if config.prioritized or config.n_step > 1:
        return [replay_buffer(config), ReplayBuffer(config.buffer_size, seed=config.seed)]
    return [replay_buffer(config)]


def td3_updates(
    config: LatentConfig, policy: LatentActionPolicy, buffer: ReplayBuffer
) -> Middleware:
    """A round of TD3's updates, on relabelled batches."""
    steps = replay_fetcher(config, buffer), latent_relabeler(policy), trainer(policy.inner)
    schedule = config.decay("learning_rate", "critic_learning_rate")
    return chain(*schedule, repeat(*steps, times=config.updates))


def vae_updates(
    config: LatentConfig, policy: LatentActionPolicy, source: ReplayBuffer | WeightedMix, times: int
) -> Middleware:
    """Updates of the VAE, from a buffer or a mix."""
    fetcher = data_fetcher(source, config.vae_batch_size, min_size=1)
    return repeat(fetcher, trainer(policy, name="vae", counts=False, schedules={}), times=times)


def new_bounds(
    config: LatentConfig, policy: LatentActionPolicy, history: ReplayBuffer
) -> Middleware:
    fetcher = data_fetcher(history, config.bounds_samples, min_size=1)
    return chain(fetcher, latent_bounds_fitter(policy))


def vae_warm_up(
    config: LatentConfig, policy: LatentActionPolicy, history: ReplayBuffer
) -> list[Phase]:
    """The VAE's first training, then its first bounds."""
    # Each iteration gets a row in the log, and a signal waits for its end.
    each = math.gcd(config.vae_warmup_updates, 100)
    updates = vae_updates(config, policy, history, each)
    return [
        phase(updates, iterations=config.vae_warmup_updates // each),
        phase(new_bounds(config, policy, history), iterations=1),
    ]
