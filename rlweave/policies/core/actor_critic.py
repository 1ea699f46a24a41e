"""A stochastic actor with an optional value function: the network behind PG and PPO."""

from dataclasses import dataclass
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from rlweave.framework.batch import as_arrays, as_dict
from rlweave.framework.errors import ConfigError
from rlweave.framework.options import Count, NonNegative
from rlweave.framework.tree import Tree, first_leaf, flatten, leaf_at, map_leaves
from rlweave.policies.core.learner import Learner
from rlweave.policies.core.options import KeyedOptions
from rlweave.policies.core.policy import Choice, Policy
from rlweave.policies.nn.cells import unrolled
from rlweave.policies.nn.distributions import ActionDistribution
from rlweave.policies.nn.history import History
from rlweave.policies.nn.losses import ExtraLoss
from rlweave.policies.nn.networks import Activation, orthogonal
from rlweave.policies.nn.noise import gumbel_noise, normal_noise
from rlweave.policies.watch import untraced

_ROWS_AT_ONCE = 2048  # bounds the memory that valuing a long rollout takes


@dataclass(frozen=True, kw_only=True)
class ActorCriticOptions(KeyedOptions):
    hidden_sizes: tuple[Count, ...] = (64, 64)
    """Widths of the hidden layers, in the actor and in the critic."""
    activation: Activation = "tanh"
    """What follows each hidden layer."""
    value_weight: NonNegative = 0.5
    """The weight of the value loss."""
    entropy_weight: NonNegative = 0.0
    """The weight of the entropy bonus."""
    initial_log_std: float = 0.0
    """For Box actions, where the action range is [-1, 1]."""


Opts = TypeVar("Opts", bound=ActorCriticOptions)


class ActorCritic(Policy[Opts]):
    """One encoder and an optional memory, then separate networks for the actor and the critic.

    A critic that sees other keys has its own encoder, and still reads the actor's memory.

    It learns from its own sample, which it stores in the inference output. Clipping, or a
    middleware that replaces the action, is then a part of the environment.
    """

    def build(
        self,
        encoder: nn.Module | None,
        actor: nn.Module | None,
        critic: nn.Module | None,
        extra_loss: ExtraLoss | None,
        *,
        has_critic: bool = True,
        lstm_size: int | None = None,
        critic_encoder: nn.Module | None = None,
    ) -> None:
        layout, self._logits = self.layout, self.layout.logits
        self.noise_size, memory = layout.logits + layout.reals, self._memory
        is_apart = critic_encoder is not None or self.options.critic_keys != self.acting_keys
        if not has_critic and critic_encoder is not None:
            raise ConfigError("critic_encoder would go unused; set baseline=True, or leave it out")
        with self.building():
            self.encoder, width = Learner.make_encoder(self, encoder, self.options.actor_keys)
            self.lstm, self._recalled = memory.cell(width, lstm_size)  # of whichever kind
            if self.lstm is not None:
                memory.cell_size, memory.is_in_encoders = self.lstm.state_size, False
                self.state_size = memory.cell_size + memory.last_size
            width += self._recalled  # the heads see the features beside the memory
            self.actor = self.make_head("actor", actor, width, self.noise_size)
            self.critic_encoder: nn.Module | None = None
            if is_apart and has_critic:
                keys = self.options.critic_keys
                self.critic_encoder, width = Learner.make_encoder(self, critic_encoder, keys)
                width += self._recalled
            self.critic = self.make_head("critic", critic, width, 1) if has_critic else None
            for head, given, gain in ((self.actor, actor, 0.01), (self.critic, critic, 1.0)):
                if head is not None and given is None:
                    orthogonal(head, gain)
            log_std = torch.full((layout.reals,), self.options.initial_log_std)
            self.log_std = nn.Parameter(log_std) if layout.reals else None
            self.extra_loss = extra_loss
        self.entropy_weight = self.dial("entropy_weight", self.options.entropy_weight)
        self.optimizer = self.make_optimizer(self)

    def draw_noise(self, rng: np.random.Generator, rows: int) -> Any:
        logits, parts = self._logits, []
        if logits:
            parts.append(gumbel_noise(rng, (rows, logits)))
        if logits < self.noise_size:
            parts.append(normal_noise(rng, (rows, self.noise_size - logits)))
        if len(parts) == 1:
            return parts[0]
        return torch.cat(parts, 1) if isinstance(parts[0], Tensor) else np.concatenate(parts, 1)

    def _features(self, prepared: Tree, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """And the next state of the memory's cell."""
        features = self.encoder(prepared)
        if self.lstm is None or state is None:
            return features, None
        step: Any = self._memory.history(prepared, state)
        step.last = self.prepare.prepared_last(step.last)
        return step.recalled(self.lstm, features), step.found[0]

    def _value(self, prepared: Tree, features: Any) -> Tensor:
        """`features` are the actor's, which end with its memory."""
        if self.critic_encoder is not None:
            is_history, size = isinstance(prepared, History), self._recalled
            own = self.critic_encoder(prepared.obs if is_history else prepared)
            own = prepared.chosen(own) if is_history else own
            features = torch.cat([own, features[:, -size:]], 1) if size else own
        return self.value_scale(self.critic(features).squeeze(1))  # type: ignore[misc]

    def _distribution(self, features: Tensor, mask: Tensor | None) -> ActionDistribution:
        return ActionDistribution(self.layout, self.actor(features), self.log_std, mask)

    def choose(self, obs: Tree, noise: Tensor, mask: Tensor | None, state: Tensor | None) -> Choice:
        features, next_state = self._features(self.prepare(obs), state)
        distribution = self._distribution(features, mask)
        sample = distribution.sample(noise)
        output = {**sample, "log_prob": distribution.log_prob(sample)}
        if state is not None:
            output["state"] = state
        # A copy, or a middleware that edits the action in place would change the sample too.
        choice = sample["choice"].clone() if "choice" in sample else None
        action = self.layout.to_action(choice, sample.get("real"))
        if next_state is not None:
            next_state = self._memory.state_after(next_state, action)
        return action, output, next_state

    def assess(self, batch: dict[str, Any]) -> tuple[ActionDistribution, Tensor | None]:
        """The action distributions and values of a flat minibatch, with gradients."""
        prepared = self.prepare(batch["obs"])
        if isinstance(prepared, History):  # sequences from a buffer or a dataset
            features = prepared.recalled(self.lstm, self.encoder(prepared.obs))
        else:
            features = self.encoder(prepared)
            if self.lstm is not None:
                features = torch.cat([features, self._over_rollout(features, batch)], 1)
        value = None if self.critic is None else self._value(prepared, features)
        return self._distribution(features, batch.get("action_mask")), value

    def _over_rollout(self, features: Tensor, batch: dict[str, Any]) -> Tensor:
        """The memory's output for each row. After a gap comes a new episode, or nothing."""
        rows = batch.get("sequences", batch.get("gapped_sequences"))
        if rows is None:
            raise ConfigError("a recurrent policy needs sequences; set epochs(sequence_length=…)")
        steps, has_gaps = batch["episode_step"], "sequences" not in batch
        stored: Any = self._memory.history(features, batch["inference_output"]["state"])
        if stored.last is not None:
            features = torch.cat([features, self.prepare.prepared_last(stored.last)], 1)  # type: ignore[list-item]
        if has_gaps:
            features, steps = features[rows.flatten()], steps[rows]
        state, is_first = stored.state[rows[:, 0]], steps.view_as(rows) == 0
        memory = unrolled(self.lstm, features.unflatten(0, rows.shape), state, is_first)
        return memory[rows >= 0] if has_gaps else memory.flatten(0, 1)

    @untraced
    def values(self, transitions: Any) -> tuple[Tensor, Tensor] | None:
        """V(obs) and V(next_obs), shaped like `reward`; `None` without a critic."""
        if self.critic is None:
            return None
        self._structure.refresh()
        with torch.no_grad():
            acting, device = self._acting["collect"], as_dict(transitions)["reward"].device
            value, next_value = acting.run(self.device, self._both_values, transitions)
            return value.to(device), next_value.to(device)

    def _both_values(self, transitions: Any) -> tuple[Tensor, Tensor]:
        data = self.on_device(transitions)
        reward, state = data["reward"], data.get("inference_output", {}).get("state")
        shape = reward.shape
        obs, next_obs = (_as_rows(data[name], reward.dim()) for name in ("obs", "next_obs"))
        value, next_state = self._values(obs, None if state is None else state.flatten(0, -2))
        if next_state is not None and self._memory.last_size:
            action, seen = _as_rows(data["action"], reward.dim()), data.get("seen_reward", reward)
            next_state = self._memory.state_after(next_state, action, seen)
        # On a device, finding the rows that need no second look would make the host wait.
        if next_state is not None or not as_dict(transitions)["reward"].is_cpu:
            return value.view(shape), self._values(next_obs, next_state)[0].view(shape)
        # Most next observations are the observations of the following step, valued already.
        stride = shape[1:].numel()
        next_value, rows = value.roll(-stride), _new_rows(as_dict(transitions), shape, stride)
        rows = rows.to(self.device)
        next_value[rows] = self._values(map_leaves(lambda x: x[rows], next_obs), None)[0]
        return value.view(shape), next_value.view(shape)

    def _values(self, obs: Tree, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        values, states = [], []
        width = sum(leaf.size for leaf in self.observations.leaves)
        if self._is_on_cpu:  # pictures are quicker in parts that stay in the cache
            size = min(max(2**22 // width, 1), _ROWS_AT_ONCE)
        else:  # a GPU is idle between small calls
            size = _ROWS_AT_ONCE * min(max(2**14 // width, 1), 64)
        for start in range(0, len(first_leaf(obs)), size):
            part = itemgetter(slice(start, start + size))
            prepared, features, after = self.prepare(map_leaves(part, obs)), None, None
            if state is not None or self.critic_encoder is None:
                features, after = self._features(prepared, None if state is None else part(state))
            values.append(self._value(prepared, features))
            states += [] if after is None else [after]
        return torch.cat(values), torch.cat(states) if states else None


def _new_rows(data: Tree, shape: torch.Size, stride: int) -> Tensor:
    """The flat rows whose `next_obs` is not the `obs` that lies `stride` rows on."""
    count, next_obs = shape.numel(), as_arrays(data["next_obs"])
    is_new = np.arange(count) >= count - stride
    for path, leaf in flatten(as_arrays(data["obs"])).items():
        now, then = (x.reshape(count, -1) for x in (leaf, leaf_at(next_obs, path)))
        # NumPy's inner loops follow the layout, and short ones are slow.
        differs = np.asarray(now[stride:] != then[:-stride], order="F" if now[0].size < 32 else "C")
        is_new[:-stride] |= differs.any(axis=1)
    return torch.from_numpy(is_new.nonzero()[0])


def _as_rows(tree: Tree, leading: int) -> Tree:
    return map_leaves(lambda x: x.flatten(0, leading - 1), tree)
