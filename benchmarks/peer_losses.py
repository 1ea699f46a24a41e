"""Our losses beside sb3-contrib's and d3rlpy's, from the same weights, batches and noise.

    pip install sb3-contrib d3rlpy && python benchmarks/peer_losses.py

It fails if a pair differs by more than rounding. Each row names any deliberate difference.
"""

import sys
from collections.abc import Iterator
from typing import Any

import d3rlpy
import gymnasium as gym
import numpy as np
import sb3_contrib
import torch
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from torch import Tensor, nn

from rlweave.policies import CrossQPolicy, IQLPolicy, RainbowPolicy, TD3BCPolicy, TQCPolicy
from rlweave.policies.nn import mlp

ROWS, WIDTH, REALS, CHOICES, HIDDEN, UPDATES, TOLERANCE = 64, 5, 3, 4, [32, 32], 4, 2e-4
SEEN, BOX = gym.spaces.Box(-9, 9, (WIDTH,)), gym.spaces.Box(-1, 1, (REALS,))
# The peers do not normalise, and they have their papers' rates.
RAW: Any = {"normalize_observations": False, "normalize_values": False}
PAPERS: Any = RAW | {"learning_rate": 3e-4, "tau": 0.005}
Rows = Iterator[tuple[str, Any, Any]]  # what is compared, ours, and the peer's


class Spaces(gym.Env):
    def __init__(self, actions: gym.Space) -> None:
        self.observation_space, self.action_space = SEEN, actions


def batch_of(number: int, *, is_discrete: bool = False) -> dict[str, Tensor]:
    torch.manual_seed(100 + number)
    action = torch.randint(CHOICES, (ROWS,)) if is_discrete else torch.rand(ROWS, REALS) * 2 - 1
    obs, next_obs = torch.randn(2, ROWS, WIDTH) * 2 + 1
    ends = {"reward": 3 * torch.randn(ROWS), "terminated": torch.rand(ROWS) < 0.2}
    return {"obs": obs, "action": action, "next_obs": next_obs, **ends}


def draws(number: int, count: int) -> list[Tensor]:
    """What the peer draws after the same seed."""
    torch.manual_seed(number)
    return [torch.randn(ROWS, REALS) for _ in range(count)]


@torch.no_grad()
def take(ours: nn.Module, theirs: Any, *heads: nn.Linear) -> None:
    """Copy a network's parameters in order. Our last layer is the peer's `heads` side by side."""
    weights = list(theirs.parameters())
    if heads:
        weights += [torch.cat([getattr(x, name) for x in heads]) for name in ("weight", "bias")]
    for own, other in zip(ours.parameters(), weights, strict=True):
        own.copy_(other)


def sb3_update(model: Any, batch: dict[str, Tensor], number: int) -> dict[str, float]:
    action, reward, ends = (batch[k].reshape(ROWS, -1) for k in ("action", "reward", "terminated"))
    sample = ReplayBufferSamples(batch["obs"], action, batch["next_obs"], ends.float(), reward)
    model.replay_buffer.sample = lambda *_, **__: sample
    model.set_logger(Logger(None, []))
    torch.manual_seed(number)
    model.train(1, ROWS)
    return {name.removeprefix("train/"): x for name, x in model.logger.name_to_value.items()}


def our_update(policy: Any, batch: dict[str, Tensor], *noise: Tensor) -> Any:
    """With this noise in place of the first of the update's inputs."""
    usual = type(policy).update_inputs
    policy.update_inputs = lambda rows: (*noise, *usual(policy, rows)[len(noise) :])
    return policy.learn(batch)


def qr_dqn() -> Rows:
    """Double, dueling and noisy layers are off."""
    actions, atoms = gym.spaces.Discrete(CHOICES), 10
    shape = {"net_arch": HIDDEN, "n_quantiles": atoms, "optimizer_class": torch.optim.Adam}
    peer = sb3_contrib.QRDQN("MlpPolicy", Spaces(actions), 1e-3, 1, policy_kwargs=shape, seed=0)
    off: Any = {"double": False, "dueling": False, "noisy": False, "max_grad_norm": None}
    ours = RainbowPolicy(
        SEEN, actions, hidden_sizes=HIDDEN, atoms=atoms, target_period=250, **off, **RAW
    )
    order = torch.arange(atoms * CHOICES).view(atoms, CHOICES).T.flatten()  # ours is by action
    for network in (ours.critic, ours.target):
        take(network, peer.quantile_net)
        for weight in list(network.parameters())[-2:]:
            weight.data.copy_(weight[order])
    for number in range(UPDATES):
        batch = batch_of(number, is_discrete=True)
        yield "loss", ours.learn(batch).loss, sb3_update(peer, batch, number)["loss"]


def take_soft(ours: Any, peer: Any, *critics: Any) -> None:
    peer.actor.log_std.bias.data -= 2  # away from where tanh saturates
    take(ours.actor, peer.actor.latent_pi, peer.actor.mu, peer.actor.log_std)
    for each in critics:
        take(each, peer.critic)


def tqc() -> Rows:
    """Our log-density is exact. The peer's has an ε in a logarithm, which shows where tanh
    saturates, so the actors here, and for crossq, start with small deviations.
    """
    peer = sb3_contrib.TQC("MlpPolicy", Spaces(BOX), 1e-3, 1, policy_kwargs={"net_arch": HIDDEN})
    ours = TQCPolicy(SEEN, BOX, hidden_sizes=HIDDEN, temperature=1.0, tau=0.005, **RAW)
    take_soft(ours, peer, ours.critic, ours.target_critic)
    for number in range(UPDATES):
        batch = batch_of(number)
        own = our_update(ours, batch, *draws(number, 2)[::-1])
        other = sb3_update(peer, batch, number)
        yield "critic", own.critic_loss, other["critic_loss"]
        yield "actor", own.actor_loss, other["actor_loss"]
        yield "temperature", own.temperature, other["ent_coef"]


def crossq() -> Rows:
    """Our critic loss is the sum over both critics, as for `sac`, and the peer's is half of it.

    After the warm-up we use Ioffe's formula, and the peer has ε in another place, so ε is 1e-8
    here. The peer's temperature has Adam's usual β₁.
    """
    norms = {"renorm_warmup_steps": 1, "batch_norm_eps": 1e-8, "batch_norm_momentum": 0.3}
    peer = sb3_contrib.CrossQ(
        "MlpPolicy",
        Spaces(BOX),
        1e-3,
        1,
        policy_delay=2,
        policy_kwargs={"net_arch": HIDDEN} | norms,
    )
    same: Any = {"renorm_warm_up": 1, "renorm_momentum": 0.3, "actor_period": 2}
    same |= RAW | {"temperature": 1.0}
    ours = CrossQPolicy(SEEN, BOX, hidden_sizes=HIDDEN, critic_hidden_sizes=HIDDEN, **same)
    for layer in (x for x in ours.modules() if hasattr(x, "warm_up")):
        layer.eps = 1e-8
    take_soft(ours, peer, ours.critic)
    for number in range(UPDATES):
        batch = batch_of(number)
        own, other = our_update(ours, batch, *draws(number, 2)), sb3_update(peer, batch, number)
        yield "critic, halved", own.critic_loss / 2, other["critic_loss"]
        if "actor_loss" in other:
            yield "actor", own.actor_loss, other["actor_loss"]


def d3rlpy_learner(config: Any, *networks: str, **options: Any) -> Any:
    factory = d3rlpy.models.VectorEncoderFactory(HIDDEN)
    learner = config(
        **{f"{name}_encoder_factory": factory for name in networks}, **options
    ).create()
    learner.create_impl((WIDTH,), REALS)
    return learner.impl


def d3rlpy_batch(batch: dict[str, Tensor]) -> Any:
    reward, ends = batch["reward"][:, None], batch["terminated"][:, None].float()
    obs, action, steps = batch["obs"], batch["action"], torch.ones(ROWS, 1)
    return d3rlpy.torch_utility.TorchMiniBatch(
        obs, action, reward, batch["next_obs"], action, reward, ends, steps, "cpu"
    )


def td3_bc() -> Rows:
    peer = d3rlpy_learner(d3rlpy.algos.TD3PlusBCConfig, "actor", "critic")
    ours = TD3BCPolicy(SEEN, BOX, hidden_sizes=HIDDEN, **PAPERS)
    for own in (ours.actor, ours.target_actor):
        take(own, peer.modules.policy)
    for own in (ours.critic, ours.target_critic):
        take(own, peer.modules.q_funcs)
    for number in range(1, UPDATES + 1):
        batch = batch_of(number)
        own = our_update(ours, batch, *draws(number, 1))
        torch.manual_seed(number)
        other = peer.update(d3rlpy_batch(batch), number)
        yield "critic", own.critic_loss, other["critic_loss"]
        if "actor_loss" in other:
            yield "actor", own.actor_loss, other["actor_loss"]


def iql() -> Rows:
    """Our networks take one step together; the peer's actor sees the values after their step.

    So ours takes the peer's weights before each batch. Our stock actor's mean is clipped in
    acting, not squashed, so this one is given the peer's tanh.
    """
    peer = d3rlpy_learner(
        d3rlpy.algos.IQLConfig, "actor", "critic", "value", critic_learning_rate=0.01
    )
    actor, theirs = nn.Sequential(mlp(WIDTH, HIDDEN, REALS, "relu"), nn.Tanh()), peer.modules
    ours = IQLPolicy(SEEN, BOX, actor=actor, hidden_sizes=HIDDEN, beta=3.0, **PAPERS)
    for number in range(UPDATES):
        batch = batch_of(number)
        given = d3rlpy_batch(batch)
        action = theirs.policy(given.observations)
        take(actor, theirs.policy._encoder, theirs.policy._mu)
        take(ours.critic, theirs.value_func)
        take(ours.q, theirs.q_funcs)
        take(ours.target_q, theirs.targ_q_funcs)
        ours.log_std.data.copy_(action.logstd[0])
        own, critics = (
            ours.learn(batch),
            peer.compute_critic_loss(given, peer.compute_target(given)),
        )
        yield "Q", own.q_loss, critics.q_loss
        yield "value", own.value_loss, critics.v_loss
        yield "actor", own.actor_loss, peer.compute_actor_loss(given, action).actor_loss
        peer.update(given, number)


def main() -> None:
    torch.set_num_threads(1)
    print(f"sb3-contrib {sb3_contrib.__version__}, d3rlpy {d3rlpy.__version__}\n")
    print("| | loss | ours, last | the peer's | largest relative gap |\n|---|---|--:|--:|--:|")
    checks, worst = (qr_dqn, tqc, crossq, iql, td3_bc), 0.0
    for check in checks:
        torch.manual_seed(0)
        pairs: dict[str, list[list[float]]] = {}
        for name, *both in check():
            pairs.setdefault(name, []).append([torch.as_tensor(x).item() for x in both])
        for name, (own, other) in ((name, np.transpose(x)) for name, x in pairs.items()):
            gap = np.abs(own / other - 1).max()
            worst = np.maximum(worst, gap)
            print(f"| {check.__name__} | {name} | {own[-1]:.6f} | {other[-1]:.6f} | {gap:.0e} |")
    for check in (check for check in checks if check.__doc__):
        print(f"\n{check.__name__}: {' '.join(str(check.__doc__).split())}")
    sys.exit(0 if worst <= TOLERANCE else f"the losses differ by up to {worst:.0e}")


if __name__ == "__main__":
    main()
