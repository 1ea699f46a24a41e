"""Takes over a trained model of Stable-Baselines3. It imports nothing of that library."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlweave.envs.spaces import Codec
from rlweave.framework.errors import ConfigError
from rlweave.framework.tree import leaf_at
from rlweave.policies.algorithms import DQNPolicy, PPOPolicy, SACPolicy, TD3Policy
from rlweave.policies.core import Policy
from rlweave.policies.nn.readings import leaf_name

Layers = list[tuple[Tensor, Tensor]]  # each linear layer's weight and bias
_ACTIVATIONS = {nn.ReLU: "relu", nn.Tanh: "tanh", nn.ELU: "elu", nn.SiLU: "silu"}
_NOT_DEFAULT = "only the default MLP can be imported, and this model {}"


def from_sb3(model: Any, vec_normalize: Any = None) -> Policy[Any]:
    """A policy with the networks of a Stable-Baselines3 model, which acts as the model does.

    Export it, or train it on with `rlweave.train("ppo", env=…, init_from=policy)`. The optimiser's
    moments and the replay buffer are not taken.

    Args:
        model: A PPO, SAC, TD3 or DQN with the default MLP, such as `PPO.load(path)` returns.
        vec_normalize: The `VecNormalize` that it was trained in. By default, that of the model's
            environment, if it has one; a model that was only loaded has none.
    """
    names = [kind.__name__ for kind in type(model).__mro__]
    importers = {"PPO": _ppo, "SAC": _sac, "TD3": _td3, "DQN": _dqn}
    if (name := next((name for name in names if name in importers), None)) is None:
        raise ConfigError(
            f"from_sb3 takes a PPO, SAC, TD3 or DQN, not a {names[0]}; load a file with "
            "Stable-Baselines3 itself, as in PPO.load(path), since that runs code from it"
        )
    if getattr(model, "use_sde", False):
        raise ConfigError(_NOT_DEFAULT.format("explores by gSDE (use_sde)"))
    if (activation := _ACTIVATIONS.get(model.policy.activation_fn)) is None:
        raise ConfigError(_NOT_DEFAULT.format(f"has {model.policy.activation_fn.__name__}"))
    scaling = vec_normalize or model.get_vec_normalize_env()
    tables = [x for x in Codec(model.observation_space).leaves if len(x.shape) > 1]
    options = {
        "gamma": model.gamma,
        "learning_rate": float(model.lr_schedule(1.0)),
        "activation": activation,
        "normalize_observations": bool(scaling and scaling.norm_obs),
        "normalize_values": False,
        "read_as": dict.fromkeys(map(leaf_name, tables), "values"),
    }
    has_unit = scaling and scaling.norm_reward
    unit = float(np.sqrt(scaling.ret_rms.var + scaling.epsilon)) if has_unit else 1.0
    with torch.no_grad():
        policy = importers[name](model, options, unit)
        _take_statistics(policy, scaling)
    _require_same_actions(policy, model, scaling)
    return policy


def _layers(*networks: nn.Module) -> Layers:
    found = (x for network in networks for x in network.modules() if isinstance(x, nn.Linear))
    return [(x.weight.cpu(), x.bias.cpu()) for x in found]


def _built(kind: Any, model: Any, layers: Layers, **options: Any) -> Any:
    widths = [len(bias) for _, bias in layers[:-1]]
    return kind(model.observation_space, model.action_space, hidden_sizes=widths, **options)


def _fill(network: nn.Module, layers: Layers) -> None:
    own = _layers(network)
    shapes = [[list(weight.shape) for weight, _ in each] for each in (layers, own)]
    if shapes[0] != shapes[1]:
        why = f"has the layers {shapes[0]} where its spaces and its actor call for {shapes[1]}"
        raise ConfigError(_NOT_DEFAULT.format(why))
    for ours, theirs in zip(own, layers, strict=True):
        for tensor, source in zip(ours, theirs, strict=True):
            tensor.copy_(source)


def _scaled(layers: Layers, factor: Any, shift: Any = 0.0) -> Layers:
    """The network whose outputs are `(output − shift) · factor`."""
    (weight, bias), factor = layers[-1], torch.as_tensor(factor).reshape(-1)
    return [*layers[:-1], (weight * factor[:, None], (bias - shift) * factor)]


def _ppo(model: Any, options: dict[str, Any], unit: float) -> Policy[Any]:
    theirs = model.policy
    actor = _layers(theirs.mlp_extractor.policy_net, theirs.action_net)
    options |= {"clip_range": model.clip_range(1.0), "max_grad_norm": model.max_grad_norm}
    options |= {"entropy_weight": model.ent_coef, "value_weight": model.vf_coef}
    policy = _built(PPOPolicy, model, actor, target_kl=model.target_kl, **options)
    if policy.log_std is not None:  # its actions are in the task's units, and ours in [-1, 1]
        actor = _scaled(actor, 1 / policy.layout.radius, policy.layout.centre)
        policy.log_std.copy_(theirs.log_std.cpu() - policy.layout.radius.log())
    _fill(policy.actor, actor)
    _fill(policy.critic, _scaled(_layers(theirs.mlp_extractor.value_net, theirs.value_net), unit))
    return policy


def _twin(kind: Any, model: Any, actor: Layers, unit: float, **options: Any) -> Any:
    policy = _built(kind, model, actor, tau=model.tau, reward_scale=1 / unit, **options)
    _fill(policy.actor, actor)
    _fill(policy.critic, _layers(model.critic))
    _fill(policy.target_critic, _layers(model.critic_target))
    return policy


def _sac(model: Any, options: dict[str, Any], unit: float) -> Policy[Any]:
    *hidden, mean, log_std = _layers(model.actor.latent_pi, model.actor.mu, model.actor.log_std)
    actor = [*hidden, (torch.cat([mean[0], log_std[0]]), torch.cat([mean[1], log_std[1]]))]
    is_learned = model.log_ent_coef is not None
    temperature = float(model.log_ent_coef.exp() if is_learned else model.ent_coef_tensor)
    options |= {"temperature": temperature, "learn_temperature": is_learned}
    options |= {"target_entropy": model.target_entropy}
    return _twin(SACPolicy, model, actor, unit, **options)


def _td3(model: Any, options: dict[str, Any], unit: float) -> Policy[Any]:
    options |= {"actor_period": model.policy_delay, "target_noise": model.target_policy_noise}
    options |= {"target_noise_clip": model.target_noise_clip}
    policy = _twin(TD3Policy, model, _layers(model.actor), unit, **options)
    _fill(policy.target_actor, _layers(model.actor_target))
    return policy


def _dqn(model: Any, options: dict[str, Any], unit: float) -> Policy[Any]:
    policy = _built(DQNPolicy, model, _layers(model.q_net), **options)
    _fill(policy.critic, _scaled(_layers(model.q_net), unit))
    _fill(policy.target, _scaled(_layers(model.q_net_target), unit))
    return policy


def _take_statistics(policy: Policy[Any], scaling: Any) -> None:
    for path, normalizer in policy.prepare.normalizers():
        if path and path[0] not in scaling.obs_rms:
            raise ConfigError(_NOT_DEFAULT.format(f"normalises some keys, but not {path[0]}"))
        moments = leaf_at(scaling.obs_rms, path)
        count = np.full(moments.mean.shape, max(round(moments.count), 2), float)
        sums = np.stack([count, moments.mean, 0 * count, moments.var * count])
        normalizer.moments.load_state_dict({"sums": sums})
        normalizer.clip, normalizer.epsilon = float(scaling.clip_obs), float(scaling.epsilon)
        normalizer.refresh(None)


def _require_same_actions(policy: Policy[Any], model: Any, scaling: Any) -> None:
    """A model can differ from the default in more ways than its attributes show."""
    space = copy.deepcopy(model.observation_space)
    space.seed(0)
    differing = 0
    for obs in (space.sample() for _ in range(32)):
        theirs = model.predict(scaling.normalize_obs(obs) if scaling else obs, deterministic=True)
        ours = np.ravel(policy.act(obs))
        width = policy.layout.radius.numpy() if policy.layout.reals else 1
        differing += not (abs(ours - theirs[0].ravel()) <= 1e-3 * width).all()
    if differing > 1:  # two choices may tie but for rounding
        why = "acts otherwise, as with pictures or a features extractor of its own"
        raise ConfigError(_NOT_DEFAULT.format(why))
