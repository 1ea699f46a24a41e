"""What the stock policies share: acting and saving, on top of `Learner`. It knows no algorithm."""

import copy
import inspect
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, TypeAlias

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from rlweave.envs.spaces import Codec, space_to_data
from rlweave.framework.batch import as_arrays, as_batch, as_dict
from rlweave.framework.devices import to_device, to_device_of
from rlweave.framework.errors import ConfigError, RlweaveWarning
from rlweave.framework.tree import Tree, first_leaf, leaf_at, map_leaves
from rlweave.policies.core.acting import ActingState, ActionRunner, Progress
from rlweave.policies.core.learner import Learner, Opts
from rlweave.policies.core.loading import class_path
from rlweave.policies.core.marks import takes_arrays
from rlweave.policies.core.memory import Memory, remembering
from rlweave.policies.core.options import part_of
from rlweave.policies.nn.actions import ActionLayout
from rlweave.policies.nn.noise import generator_for
from rlweave.policies.watch import untraced

Choice: TypeAlias = tuple[Tree, dict[str, Tensor], Tensor | None]


class Policy(Learner[Opts]):
    """A base for policies. A subclass builds networks and writes three methods:

    `draw_noise` and `choose` to act, and `update` to learn. The last two are plain PyTorch on
    nested dicts of tensors, and draw no random numbers themselves.
    """

    _run_as_python = (*Learner._run_as_python, "collect", "draw_noise", "observe", "reset")
    _run_as_python = (*_run_as_python, "remember", "hold")
    noise_size: int
    state_size = 0  # of the recurrent state
    takes_memory: ClassVar[bool] = True  # False if its update needs plain observations
    masked: Tensor

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if "choose" in vars(cls):
            cls.choose = remembering(cls.choose)  # type: ignore[method-assign]

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        defaults: Opts,
        *,
        seed: int = 0,
        device: str | torch.device = "cpu",
        compile: bool = False,
        memory: Any = None,
        **options: Any,
    ) -> None:
        run: dict[str, Any] = {"seed": seed, "device": device, "compile": compile}
        super().__init__(observation_space, defaults, **run, **options)
        self.action_space, self.actions = action_space, Codec(action_space, is_action=True)
        self.layout = ActionLayout(self.actions)
        self._memory = Memory(self.options, memory, self.layout, self.prepare)
        if self._memory.is_asked and not self.takes_memory:
            raise self._no_memory()
        self._act_on(getattr(self.options, "actor_keys", ()))
        self.register_buffer("masked", torch.tensor(False))  # whether it has been given masks
        self._explores_by = set(inspect.signature(self.draw_noise).parameters)
        self._acting: dict[str, ActingState] = {
            "collect": self.progress,
            "act": ActingState(seed, stream=4),
        }
        self._choose = ActionRunner(self)

    def make_encoder(
        self, given: nn.Module | None, keys: Sequence[str] | None = None
    ) -> tuple[nn.Module, int]:
        """The user's encoder or the default one, with any memory, and the width of its features.

        With `keys`, it sees only those of a Dict observation. Make the actor's first.
        """
        made = super().make_encoder(given, keys)
        return self._memory.around(*made) if self._memory.is_asked else made

    def _finish_building(self) -> None:
        memory = self._memory
        if memory.is_asked and not memory.cell_size:
            raise self._no_memory()
        if memory.cell_size:
            self.state_size = memory.cell_size + memory.last_size
        super()._finish_building()

    def _no_memory(self) -> ConfigError:
        return ConfigError(
            f"{type(self).__name__} takes no memory; use ppo, dqn, sac, td3 or bc, or in a policy "
            "of your own build each network on make_encoder"
        )

    def _act_on(self, keys: tuple[str, ...]) -> None:
        """Acting reads only these keys of a Dict observation, or all of it if there are none."""
        self.acting_keys, self.acts_on = keys, Codec(part_of(self.observation_space, keys))

    @property
    def gamma(self) -> float:
        return self.options.gamma  # type: ignore[attr-defined]

    @property
    def knows_values(self) -> bool:
        """False while its critic's outputs have no unit, so that they would only be noise."""
        scale = self.value_scale
        return bool(self.progress.updates or not scale.is_on or scale.fits)

    @untraced
    def paths(self) -> dict[str, str]:
        fused = self._choose.fused_path
        acting = f"fused with the task's steps; {fused}" if fused else self._choose.path
        return {"acting": acting, **super().paths()}

    # Acting

    def draw_noise(self, rng: np.random.Generator, rows: int) -> Any:
        """Exploration noise, float32 [rows, noise_size]. Keywords are `collect_kwargs`.

        For a tensor simulator, `normal_noise` and its kin draw on the device. An array is copied.
        """
        raise NotImplementedError

    def choose(self, obs: Tree, noise: Tensor, mask: Tensor | None, state: Tensor | None) -> Choice:
        """The action, what else to store, and the next state. Zero noise gives the best action."""
        raise NotImplementedError

    @takes_arrays
    def collect(
        self, obs: Any, *, action_mask: Any = None, deterministic: bool = False, **exploration: Any
    ) -> tuple[Any, Any]:
        """Actions for a batch of observations, and the inference output.

        Given arrays, as by the inferencer, it returns arrays. Given tensors, it returns tensors.
        """
        acting = self._acting["collect"]
        if type(obs) is not np.ndarray and type(first_leaf(obs)) is not np.ndarray:
            if acting.keeps_tensors:
                return self._collect_tensors(as_dict(obs), action_mask, deterministic, exploration)
            chosen = Policy.collect(
                self,
                as_arrays(obs),
                action_mask=action_mask,
                deterministic=deterministic,
                **exploration,
            )
            return as_batch(chosen[0]), as_batch(chosen[1])
        if action_mask is not None:
            action_mask = as_arrays(action_mask)
            self.masked.fill_(True)
        if (
            (self._normalizers or self.state_size)
            and type(acting) is Progress
            and not deterministic
        ):
            self._refresh_normalizers(obs)
        return self._play(acting, obs, action_mask, deterministic, exploration)

    def _collect_tensors(
        self, obs: Tree, mask: Any, deterministic: bool, exploration: dict[str, Any]
    ) -> tuple[Any, Any]:
        acting = self._acting["collect"]
        if mask is not None:
            self.masked.fill_(True)
        if type(acting) is Progress and not deterministic:
            self._refresh_normalizers(obs)
        obs = {key: obs[key] for key in self.acting_keys} or obs
        rows = len(first_leaf(obs))
        if deterministic:
            noise = torch.zeros(rows, self.noise_size, device=self.device)
        else:
            rng = generator_for(acting.rng, self.device, rows * self.noise_size)
            noise = self._noise(rng, rows, exploration)
        state = acting.state_for(rows, self.state_size) if self.state_size else None
        action, output, acting.state = self._choose.on_tensors(acting, obs, noise, mask, state)
        return as_batch(action), as_batch(output)

    def keep_on(self, device: torch.device) -> None:
        """`collect` will get a simulator's tensors. They, and the noise, then stay off the host."""
        self._acting["collect"].keeps_tensors = True

    def act(
        self,
        obs: Any,
        deterministic: bool = True,
        *,
        action_mask: Any = None,
        last_reward: float | None = None,
        last_action: Any = None,
    ) -> Any:
        """The action for one raw observation, as the environment takes it.

        A recurrent policy remembers between calls; call `reset()` when an episode begins. If it
        is shown the `last_reward`, give that. Give `last_action` if another ran than it chose.
        """
        if self.reads_last_step and self._acting["act"].state is not None:
            self._tell_act(last_action, last_reward)
        if action_mask is None and self.layout.choices and isinstance(obs, dict) and self.masked:
            action_mask = obs.get("action_mask")
        if action_mask is not None:
            action_mask = self.actions.flat_mask(action_mask)[None]
            if not action_mask.any():
                raise ConfigError("the action mask leaves no legal action")
        elif self.masked:
            message = "this policy learned with masks; pass the current one, act(…, action_mask=…)"
            warnings.warn(message, RlweaveWarning, stacklevel=2)
        rows = self.acts_on.to_tree([leaf[None] for leaf in self.acts_on.read(obs)])
        action, _ = self._play(self._acting["act"], rows, action_mask, deterministic, {})
        return self.actions.to_values(self.actions.from_tree(action))[0]

    def _tell_act(self, action: Any, reward: float | None) -> None:
        acting, memory = self._acting["act"], self._remembering._memory
        if memory.shows_reward and reward is None:
            raise ConfigError(
                "this policy is shown each reward; give act(…, last_reward=…) after an episode's "
                "first step, and call reset() before that"
            )
        state = np.array(as_arrays(acting.state))
        if action is not None:
            ran = self.actions.to_tree([leaf[None] for leaf in self.actions.read(action)])
            state[:, memory.cell_size :] = as_arrays(self._last_step(ran, np.zeros(1)))
        if memory.shows_reward:
            state[:, -1] = reward
        acting.state = state

    def _play(
        self,
        acting: ActingState,
        obs: Tree,
        mask: Any,
        deterministic: bool,
        exploration: dict[str, Any],
    ) -> tuple[Tree, dict[str, Any]]:
        if self.acting_keys:
            obs = {key: obs[key] for key in self.acting_keys}
        first = obs if type(obs) is np.ndarray else first_leaf(obs)
        rows = len(first)
        if deterministic:
            noise = np.zeros((rows, self.noise_size), np.float32)
        else:
            noise = self._noise(acting.rng, rows, exploration)
        state = as_arrays(acting.state_for(rows, self.state_size)) if self.state_size else None
        signature, acting.before = (first.shape, first.dtype, mask is None), state
        action, output, acting.state = self._choose(acting, signature, obs, noise, mask, state)
        return action, output

    def _noise(self, rng: np.random.Generator, rows: int, exploration: dict[str, Any]) -> Any:
        for name in exploration:
            if name not in self._explores_by:
                raise ConfigError(
                    f"{type(self).__name__} does not explore by {name!r}; remove that schedule"
                )
        return self.draw_noise(rng, rows, **exploration)

    def reset(self, finished: Any = None) -> None:
        """Clear the recurrent state of `act`, or of the environments flagged in `finished`."""
        if finished is None:
            self._acting["act"].state = None
        else:
            self._acting["collect"].clear(finished)

    @property
    def _remembering(self) -> "Policy[Any]":
        """The policy that has the memory, as a wrapper's inner one does."""
        inner: Any = self._modules.get("inner")
        is_alike = isinstance(inner, Policy) and inner.action_space == self.action_space
        return inner._remembering if is_alike else self

    @property
    def reads_last_step(self) -> bool:
        """Whether its memory is shown the last action or reward, so that it needs `remember`."""
        return bool(self._remembering._memory.last_size)

    def remember(self, action: Tree, reward: Any, valid: Any = None) -> None:
        """Tell the memory which actions ran in the step just taken, and what they earned."""
        acting, size = self._acting["collect"], self._remembering._memory.cell_size
        last = to_device_of(self._last_step(action, reward), acting.state)
        join: Any = torch.cat if isinstance(last, Tensor) else np.concatenate
        acting.state = join([acting.state[:, :size], last], 1)
        if self.prepare.last_reward is not None and type(acting) is Progress:
            self.prepare.last_reward.count((reward if valid is None else reward[valid])[:, None])

    def hold(self, rows: np.ndarray) -> None:
        """Undo the last `collect` in the memory of the flagged rows, as it was not their turn."""
        acting = self._acting["collect"]
        acting.state = np.where(rows[:, None], acting.before, acting.state)

    def _last_step(self, action: Tree, reward: Any) -> Any:
        given = map_leaves(lambda x: to_device(x, self.device), {"a": action, "r": reward})
        return self._remembering._memory.last_step(given["a"], given["r"])

    def bind_env(self, env: object, *, is_new: bool) -> None:
        """Say whose episodes the recurrent state is of, so that two managers cannot mix it up."""
        self._acting["collect"].bind_env(env, is_new=is_new)

    def observe(self, obs: Tree, valid: np.ndarray | None = None) -> None:
        """Count training observations towards the normaliser's next statistics."""
        self._acting["collect"].counts_batches = False  # type: ignore[attr-defined]
        for path, normalizer in self._normalizers:
            self._refresh_normalizers(obs)  # in case they were collected deterministically
            # Weights from before format 3, which have an epsilon, counted each leaf alone.
            for source in [path] if normalizer.epsilon else self.prepare.sources[path]:
                rows = leaf_at(obs, source)
                normalizer.count(rows if valid is None else rows.compress(valid, 0))

    def fit_normalizer(self, obs: Any) -> None:
        """Normalise by these observations too, for a policy that does not collect its own."""
        self.observe(as_arrays(obs))
        self.refresh_normalizer(obs)

    def refresh_normalizer(self, obs: Any) -> None:
        """Adopt the statistics so far at once. If there are none, centre on these observations."""
        self.progress.refreshed_at = -1
        self._refresh_normalizers(as_arrays(obs))

    def _refresh_normalizers(self, obs: Tree) -> None:
        # They change only at the first training step after an update. So a collection and the
        # updates on it see the same ones.
        if self.progress.refreshed_at != self.progress.updates:
            self.progress.refreshed_at = self.progress.updates
            for path, normalizer in self._normalizers:
                is_given = not path or path[0] in obs
                normalizer.refresh(leaf_at(obs, path) if is_given else None)
            if self.prepare.last_reward is not None:
                self.prepare.last_reward.refresh(None)

    @contextmanager
    def evaluating(self, seed: int) -> Iterator[None]:
        """Inside this block `collect` changes nothing that training depends on."""
        before, self._acting["collect"] = self._acting["collect"], ActingState(seed, stream=5)
        try:
            yield
        finally:
            self._acting["collect"] = before

    # Learning and saving

    def check_batch(self, batch: dict[str, Any]) -> None:
        self._require_fields(batch, "obs")
        self.require_rows(batch["obs"])
        if self._memory.cell_size and not (self.is_on_policy or "window" in batch):
            raise ConfigError(
                "a policy with a memory learns from sequences; give data_fetcher a sequence_length"
            )
        super().check_batch(batch)

    def copy_from(self, other: "Policy[Any]") -> None:
        """Take another policy's weights, in place. Optimisers and generators stay."""
        self.load_weights(other.weights())

    def blueprint(self) -> dict[str, Any]:
        """How to build it again, as plain data. `policy` is `None` if its class cannot do that."""
        is_plain = not self._was_given_more and self._structure.is_as_built()
        return {
            "policy": class_path(type(self)) if is_plain else None,
            "options": self.options.to_dict(),
            "seed": self.seed,
            "observation_space": space_to_data(self.observation_space),
            "action_space": space_to_data(self.action_space),
        }

    def snapshot(self) -> dict[str, Any]:
        """Everything that `load_policy` needs, as tensors and plain data."""
        weights = {
            key: x.to("cpu", copy=True) if isinstance(x, Tensor) else copy.deepcopy(x)
            for key, x in self.weights().items()
        }
        return {**self.blueprint(), "weights": weights}
