"""What the stock policies share: acting, the update step and saving. It knows no algorithm."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from rlweave.envs.spaces import Codec, space_to_data
from rlweave.framework.batch import Batch, as_arrays, as_batch, as_dict
from rlweave.framework.errors import ConfigError, RlweaveWarning, suggest
from rlweave.framework.options import Natural, check
from rlweave.framework.tree import Tree, first_leaf, leaf_at, map_leaves
from rlweave.policies.acting import ArrayFunction, Player, Progress, SavedProgress
from rlweave.policies.actions import ActionLayout
from rlweave.policies.compiling import CompiledUpdate
from rlweave.policies.device import usable_device
from rlweave.policies.first_update import require_ready_to_learn
from rlweave.policies.lowering import is_stock
from rlweave.policies.modes import UpdateMode
from rlweave.policies.networks import mlp, output_width
from rlweave.policies.observations import Encoder, Preprocessor
from rlweave.policies.optimizer import Dial, Optimizer
from rlweave.policies.options import NetworkOptions
from rlweave.policies.weights import is_extra, require_fitting_weights, weights_of

Choice: TypeAlias = tuple[Tree, dict[str, Tensor], Tensor | None]
Opts = TypeVar("Opts", bound=NetworkOptions)


class Policy(nn.Module, Generic[Opts]):
    """A base for policies. A subclass builds networks and writes three methods:

    `draw_noise` and `choose` to act, and `update` to learn. The last two are plain PyTorch on
    nested dicts of tensors, and draw no random numbers themselves.
    """

    reads: ClassVar[tuple[str, ...]] = ()  # estimated fields of a batch, for the wiring check
    noise_size: int
    state_size = 0  # of the recurrent state
    masked: Tensor

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        defaults: Opts,
        *,
        seed: int = 0,
        device: str | torch.device = "cpu",
        compile: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        self.options: Opts = defaults.merged(options)
        self.seed = check("seed", seed, Natural)
        self.device = usable_device(device)
        self._is_on_cpu = self.device.type == "cpu"
        self.observation_space, self.action_space = observation_space, action_space
        self.observations = Codec(observation_space)
        self.actions = Codec(action_space, is_action=True)
        self.prepare = self._make_preprocessor()
        self.layout = ActionLayout(self.actions)
        self.progress = Progress(seed, stream=3)
        self.saved_progress, self.rng = SavedProgress(self.progress), self.progress.rng
        self.register_buffer("masked", torch.tensor(False))  # whether it has been given masks
        self._is_checked = False
        self.dials: dict[str, Dial] = {}
        self._defaults: dict[str, float] = {}
        self._normalizers = self.prepare.normalizers()
        self._is_reduced = self.options.precision == "bfloat16"
        self._explores_by = set(inspect.signature(self.draw_noise).parameters)
        self._users_modules: list[nn.Module] = []
        self._players: dict[str, Player] = {"collect": self.progress, "act": Player(seed, stream=4)}
        self._choose = ArrayFunction(
            self.choose, self.device, self._acts_by_stock_code, self.parameters, compile
        )
        self._update: Callable[..., dict[str, Tensor]] = self.update
        if compile:
            self._update = CompiledUpdate(
                self.update, self.device, self._learns_by_stock_code, self.parameters
            )

    @property
    def gamma(self) -> float:
        return self.options.gamma  # type: ignore[attr-defined]

    # Building

    def _make_preprocessor(self) -> Preprocessor:
        normalize = getattr(self.options, "normalize_observations", False)
        return Preprocessor(self.observations, normalize)

    @contextmanager
    def building(self) -> Iterator[None]:
        """Make networks inside this block, and optimisers and targets after it.

        Their weights depend on `seed` alone, and torch's global generator is left as it was.
        """
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            yield
        super().to(self.device)

    def make_encoder(self, given: nn.Module | None) -> tuple[nn.Module, int]:
        """The user's encoder or the default one, and the width of its features."""
        encoder = Encoder(self.prepare) if given is None else self._adopt(given)
        return encoder, output_width("encoder", encoder, self.prepare.dummy())

    def make_head(self, name: str, given: nn.Module | None, inputs: int, outputs: int) -> Any:
        """The user's network, checked, or else an MLP."""
        if given is None:
            hidden, activation = self.options.hidden_sizes, self.options.activation
            return mlp(inputs, hidden, outputs, activation, reduced=self._is_reduced)
        output_width(name, given, torch.zeros(2, inputs), outputs)
        return self._adopt(given)

    def _adopt(self, module: nn.Module) -> nn.Module:
        self._users_modules.append(module)
        return module

    def dial(self, name: str, default: float) -> Dial:
        """A number in the update that `learn(batch, name=…)` may set, as schedules do."""
        self._defaults[name] = default
        return self.dials.setdefault(name, Dial(default, self.device))

    def make_optimizer(self, *parts: Any, rate: str = "learning_rate") -> Optimizer:
        """An optimiser for the modules and parameters among `parts`, at the option `rate`."""
        rate = "learning_rate" if getattr(self.options, rate) is None else rate
        modules = [part for part in parts if isinstance(part, nn.Module)]
        loose = [part for part in parts if isinstance(part, Tensor)]
        weights = [*(p for module in modules for p in module.parameters()), *loose]
        return Optimizer(weights, self.options, self.dial(rate, getattr(self.options, rate)))

    def to(self, *args: Any, **kwargs: Any) -> Any:
        # Optimisers and targets hold on to the tensors that they were built with.
        if self.masked.float().to(*args, **kwargs).type() != self.masked.float().type():
            raise ConfigError(
                "a policy cannot move; build it with device=…, and copy_from this one"
            )
        return self

    # Acting

    def draw_noise(self, rng: np.random.Generator, rows: int) -> np.ndarray:
        """Exploration noise, float32 [rows, noise_size]. Keywords are `collect_kwargs`."""
        raise NotImplementedError

    def choose(self, obs: Tree, noise: Tensor, mask: Tensor | None, state: Tensor | None) -> Choice:
        """The action, what else to store, and the next state. Zero noise gives the best action."""
        raise NotImplementedError

    def collect(
        self, obs: Any, action_mask: Any = None, deterministic: bool = False, **exploration: Any
    ) -> tuple[Any, Any]:
        """Actions for a batch of observations, and the inference output.

        Given arrays, as by the inferencer, it returns arrays. Given tensors, it returns tensors.
        """
        if type(obs) is not np.ndarray and type(first_leaf(obs)) is not np.ndarray:
            chosen = Policy.collect(self, as_arrays(obs), action_mask, deterministic, **exploration)
            return as_batch(chosen[0]), as_batch(chosen[1])
        player = self._players["collect"]
        if action_mask is not None:
            action_mask = as_arrays(action_mask)
            self.masked.fill_(True)
        if self._normalizers and type(player) is Progress and not deterministic:
            self._refresh_normalizers(obs)
        return self._play(player, obs, action_mask, deterministic, exploration)

    def act(self, obs: Any, deterministic: bool = True, action_mask: Any = None) -> Any:
        """The action for one raw observation, as the environment takes it.

        A recurrent policy remembers between calls; call `reset()` when an episode begins.
        """
        if action_mask is None and self.layout.choices and isinstance(obs, dict) and self.masked:
            action_mask = obs.get("action_mask")
        if action_mask is not None:
            action_mask = self.actions.flat_mask(action_mask)[None]
            if not action_mask.any():
                raise ConfigError("the action mask leaves no legal action")
        elif self.masked:
            message = "this policy learned with masks; pass the current one, act(…, action_mask=…)"
            warnings.warn(message, RlweaveWarning, stacklevel=2)
        rows = self.observations.to_tree([leaf[None] for leaf in self.observations.read(obs)])
        action, _ = self._play(self._players["act"], rows, action_mask, deterministic, {})
        return self.actions.to_values(self.actions.from_tree(action))[0]

    def _play(
        self, player: Player, obs: Tree, mask: Any, deterministic: bool, exploration: dict[str, Any]
    ) -> tuple[Tree, dict[str, Any]]:
        first = obs if type(obs) is np.ndarray else first_leaf(obs)
        rows = len(first)
        if deterministic:
            noise = np.zeros((rows, self.noise_size), np.float32)
        else:
            for name in exploration:
                if name not in self._explores_by:
                    raise ConfigError(
                        f"{type(self).__name__} does not explore by {name!r}; remove that schedule"
                    )
            noise = self.draw_noise(player.rng, rows, **exploration)
        state = player.state_for(rows, self.state_size) if self.state_size else None
        signature = first.shape, first.dtype, mask is None
        action, output, player.state = self._choose(signature, obs, noise, mask, state)
        return action, output

    def _own_modules(self) -> list[nn.Module]:
        return [module for name, module in self.named_modules() if not is_extra(name)]

    def _acts_by_stock_code(self) -> bool:
        return all(map(is_stock, self._own_modules()))

    def _learns_by_stock_code(self) -> bool:
        extras = (getattr(self, name, None) for name in ("extra_loss", "extra_critic_loss"))
        return self._acts_by_stock_code() and all(extra is None for extra in extras)

    def reset(self, finished: Any = None) -> None:
        """Clear the recurrent state of `act`, or of the environments flagged in `finished`."""
        if finished is None:
            self._players["act"].state = None
        else:
            self._players["collect"].clear(np.asarray(finished))

    def observe(self, obs: Tree, valid: np.ndarray | None = None) -> None:
        """Count training observations, as arrays, towards the normaliser's next statistics."""
        for path, normalizer in self._normalizers:
            self._refresh_normalizers(obs)  # in case they were collected deterministically
            rows = leaf_at(obs, path)
            normalizer.moments.add(rows if valid is None else rows[valid])

    def fit_normalizer(self, obs: Any) -> None:
        """Normalise by these observations too, for a policy that does not collect its own."""
        self.observe(arrays := as_arrays(obs))
        self.progress.refreshed_at = -1
        self._refresh_normalizers(arrays)

    def _refresh_normalizers(self, obs: Tree) -> None:
        # They change only at the first training step after an update. So a collection and the
        # updates on it see the same ones.
        if self.progress.refreshed_at != self.progress.updates:
            self.progress.refreshed_at = self.progress.updates
            for path, normalizer in self._normalizers:
                normalizer.refresh(leaf_at(obs, path))

    @contextmanager
    def evaluating(self, seed: int) -> Iterator[None]:
        """Inside this block `collect` changes nothing that training depends on."""
        before, self._players["collect"] = self._players["collect"], Player(seed, stream=5)
        try:
            yield
        finally:
            self._players["collect"] = before

    # Learning

    def update_inputs(self, rows: int) -> tuple[Any, ...]:
        """Draw noise and set dials for the next update. Returns its arguments after the batch."""
        return ()

    def update(self, batch: dict[str, Any], *inputs: Any) -> dict[str, Tensor]:
        """One update. Returns numbers to log and, for prioritised replay, `priority` [batch]."""
        raise NotImplementedError

    def learn(self, batch: Any, **scheduled: float) -> Batch:
        """Update once. Keywords, such as `learning_rate`, hold for this call only."""
        for name in scheduled:
            if name not in self.dials:
                raise ConfigError(f"{name!r} cannot be scheduled; {suggest(name, self.dials)}")
        for name, dial in self.dials.items():
            dial.set(scheduled.get(name, self._defaults[name]))
        batch = self.on_device(batch)
        if not self._is_checked:
            require_ready_to_learn(self, batch)
            self._is_checked = True
        inputs = self.update_inputs(len(first_leaf(batch["obs"])))
        if self._users_modules or self._is_reduced:
            with self._update_mode:
                output = self._update(batch, *inputs)
        else:
            output = self._update(batch, *inputs)
        self.progress.updates += 1
        return as_batch(output)

    @cached_property
    def _update_mode(self) -> UpdateMode:
        return UpdateMode(self._trained_modules())

    def _trained_modules(self) -> list[nn.Module]:
        return self._own_modules()

    def on_device(self, batch: Any) -> Tree:
        """A Batch or tensor as a plain tree on the policy's device."""
        tree = as_dict(batch)
        return tree if self._is_on_cpu else map_leaves(lambda x: x.to(self.device), tree)

    def normal(self, *shape: int) -> Tensor:
        """Standard normal noise from the policy's own generator."""
        return torch.from_numpy(self.rng.standard_normal(shape, np.float32)).to(self.device)

    def reset_optimizers(self) -> None:
        for module in self.modules():
            if isinstance(module, Optimizer):
                module.reset()

    # Copying and saving

    def weights(self) -> dict[str, Tensor]:
        """The `state_dict` without optimisers and generators: networks, targets, normaliser."""
        return weights_of(self)

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        """Load `weights` in place. Nothing changes if they do not fit."""
        require_fitting_weights(weights, self.weights())
        self.load_state_dict(weights, strict=False)

    def copy_from(self, other: "Policy[Any]") -> None:
        """Take another policy's weights, in place. Optimisers and generators stay."""
        self.load_weights(other.weights())

    def blueprint(self) -> dict[str, Any]:
        """How to build it again, as plain data. `policy` is `None` if that takes a user's code."""
        is_custom = bool(self._users_modules) or not type(self).__module__.startswith("rlweave.")
        return {
            "policy": None if is_custom else type(self).__name__,
            "options": self.options.to_dict(),
            "seed": self.seed,
            "observation_space": space_to_data(self.observation_space),
            "action_space": space_to_data(self.action_space),
        }

    def snapshot(self) -> dict[str, Any]:
        """Everything that `load_policy` needs, as tensors and plain data."""
        weights = {key: x.to("cpu", copy=True) for key, x in self.weights().items()}
        return {**self.blueprint(), "weights": weights}
