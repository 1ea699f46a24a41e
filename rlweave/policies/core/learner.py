"""What anything that trains networks shares: building them, the update step and saving."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from operator import itemgetter
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from rlweave.envs.spaces import Codec
from rlweave.framework.batch import Batch, as_arrays, as_batch, as_dict
from rlweave.framework.errors import ConfigError, suggest
from rlweave.framework.options import Natural, check
from rlweave.framework.tree import Tree, first_leaf, leaf_at, map_leaves
from rlweave.policies.accel.compiling import CompiledUpdate
from rlweave.policies.accel.lowering import is_stock
from rlweave.policies.accel.waking import KeepAwake
from rlweave.policies.core.acting import Progress, SavedProgress
from rlweave.policies.core.device import usable_device
from rlweave.policies.core.modes import UpdateMode
from rlweave.policies.core.optimizer import FLUSH_PERIOD, Dial, Optimizer, optimizers_of
from rlweave.policies.core.options import NetworkOptions
from rlweave.policies.core.weights import (
    EXTRA_LOSSES,
    is_extra,
    require_fitting_weights,
    weights_of,
)
from rlweave.policies.nn.networks import output_width
from rlweave.policies.nn.observations import Encoder, Preprocessor
from rlweave.policies.nn.perceptrons import mlp

Opts = TypeVar("Opts", bound=NetworkOptions)


def _rows(batch: dict[str, Any]) -> int:
    return first_leaf(batch.get("obs", batch)).shape[0]


class Learner(nn.Module, Generic[Opts]):
    """A base for what `trainer` trains. A subclass builds networks and writes `update`.

    That is plain PyTorch on nested dicts of tensors, and draws no random numbers itself. Further
    keywords replace fields of `defaults`. The `state_dict` holds optimisers and generator too.
    """

    reads: ClassVar[tuple[str, ...]] = ()  # estimated fields of a batch, for the wiring check

    def __init__(
        self,
        observation_space: Space,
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
        self._is_on_cpu, self._may_compile = self.device.type == "cpu", compile
        self.observation_space, self.observations = observation_space, Codec(observation_space)
        self.prepare = self._make_preprocessor()
        self.progress = Progress(seed, stream=3)
        self.saved_progress, self.rng = SavedProgress(self.progress), self.progress.rng
        self._is_checked, self._keep_awake = False, KeepAwake(self.device, terms=0)
        self._dials: dict[str, Dial] = {}
        self._defaults: dict[str, float] = {}
        self._normalizers = self.prepare.normalizers()
        self._is_reduced = self.options.precision == "bfloat16"
        self._users_modules: list[nn.Module] = []
        self._update: Callable[..., dict[str, Tensor]] = self.update
        if compile:
            self._update = CompiledUpdate(self.update, self.device, self._learns_by_stock_code)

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
        self.to(self.device)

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
        return self._dials.setdefault(name, Dial(default, self.device))

    def make_optimizer(self, *parts: Any, rate: str = "learning_rate") -> Optimizer:
        """An optimiser for the modules and parameters among `parts`, at the option `rate`."""
        rate = "learning_rate" if getattr(self.options, rate) is None else rate
        modules = [part for part in parts if isinstance(part, nn.Module)]
        loose = [part for part in parts if isinstance(part, Tensor)]
        weights = [*(p for module in modules for p in module.parameters()), *loose]
        return Optimizer(weights, self.options, self.dial(rate, getattr(self.options, rate)))

    def _own_modules(self) -> list[nn.Module]:
        return [module for name, module in self.named_modules() if not is_extra(name)]

    def _has_stock_modules(self) -> bool:
        return all(map(is_stock, self._own_modules()))

    def _learns_by_stock_code(self) -> bool:
        extras = (getattr(self, name, None) for name in EXTRA_LOSSES)
        return self._has_stock_modules() and all(extra is None for extra in extras)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        # Behind `to`, `cuda`, `half` and the rest. Optimisers and targets hold on to the tensors
        # that they were built with.
        before = torch.zeros(1, device=self.device)
        if ((after := fn(before)).device, after.dtype) != (before.device, before.dtype):
            raise ConfigError(
                f"{type(self).__name__} cannot move or change dtype; build another with device=…, "
                "and load this one's weights into it"
            )
        return super()._apply(fn, *args, **kwargs)

    # Observations

    def fit_normalizer(self, obs: Any) -> None:
        """Normalise by these observations too, if the options have `normalize_observations`."""
        for path, normalizer in self._normalizers:
            normalizer.moments.add(rows := leaf_at(as_arrays(obs), path))
            normalizer.refresh(rows)

    def _chunks(self, obs: Any, size: int) -> Iterator[Tree]:
        """Rows of observations on the device, `size` at a time, to bound what images take."""
        self._require_rows(given := as_arrays(obs))
        for first in range(0, len(first_leaf(given)), size):
            rows = map_leaves(itemgetter(slice(first, first + size)), given)
            yield self.on_device(as_batch(rows))

    def _require_rows(self, obs: Tree) -> None:
        for leaf in self.observations.leaves:
            if (shape := leaf_at(obs, leaf.path).shape)[1:] != leaf.shape:
                raise ConfigError(
                    f"{leaf.name} is {list(shape)} in the batch, and {type(self).__name__} takes "
                    f"rows of {list(leaf.shape)} from its own environment; in a pipeline, feed it "
                    "by epochs or data_fetcher"
                )

    # Learning

    def update_inputs(self, rows: int) -> tuple[Any, ...]:
        """Draw noise and set dials for the next update. Returns its arguments after the batch."""
        return ()

    def update(self, batch: dict[str, Any], *inputs: Any) -> dict[str, Tensor]:
        """One update. Returns numbers to log and, for prioritised replay, `priority` [batch]."""
        raise NotImplementedError

    def learn(self, batch: Any, **scheduled: float) -> Batch:
        """Update once. Keywords, such as `learning_rate`, hold for this call only."""
        self._keep_awake()
        for name in scheduled:
            if name not in self._dials:
                raise ConfigError(f"{name!r} cannot be scheduled; {suggest(name, self._dials)}")
        for name, dial in self._dials.items():
            dial.set(scheduled.get(name, self._defaults[name]))
        batch = self.on_device(batch)
        if not self._is_checked:
            self._require_ready(batch)
            self._expect_batches(_rows(batch))
            self._is_checked = True
        inputs = self.update_inputs(_rows(batch))
        if self._users_modules or self._is_reduced:
            with self._update_mode:
                output = self._update(batch, *inputs)
        else:
            output = self._update(batch, *inputs)
        self.progress.updates += 1
        if not self.progress.updates % FLUSH_PERIOD:
            for optimizer in optimizers_of(self):
                optimizer.flush()
        return as_batch(output)

    def _expect_batches(self, rows: int) -> None:
        """For speed alone. A compiled update has no long pause inside it, only one before."""
        terms = rows * max(self.options.hidden_sizes, default=0) ** 2
        if self._may_compile:
            self._keep_awake = KeepAwake(self.device, terms, in_c=True)
        for optimizer in optimizers_of(self):
            optimizer.keep_awake = KeepAwake(self.device, terms)

    def _require_ready(self, batch: dict[str, Any]) -> None:
        """Before the first update, refuse mistakes that would be silent or cryptic in it."""
        name = type(self).__name__
        self._require_fields(batch)
        if any(not normalizer.moments.count for _, normalizer in self._normalizers):
            raise ConfigError(
                f"{name} normalises observations but has collected none; call its "
                "fit_normalizer(obs) first or, around a policy, use a PolicyWrapper"
            )
        optimizers = optimizers_of(self)
        trained = {weight for optimizer in optimizers for weight in optimizer.trained}
        for key, weight in self.named_parameters() if optimizers else ():
            if weight.requires_grad and weight not in trained:
                raise ConfigError(
                    f"no optimiser trains {key}, which was added after {name} was built; pass it "
                    "as encoder=, actor=, critic= or extra_loss=, or freeze it"
                )

    def _require_fields(self, batch: dict[str, Any], *more: str) -> None:
        if missing := [field for field in (*more, *self.reads) if field not in batch]:
            raise ConfigError(
                f"{type(self).__name__} learns from {', '.join(missing)}, which the batch lacks; "
                "advantages and returns come from gae_estimator or monte_carlo_estimator, "
                "followed by epochs"
            )

    @cached_property
    def _update_mode(self) -> UpdateMode:
        is_plain = not self._users_modules and self._learns_by_stock_code()
        return UpdateMode(self._trained_modules(), trains=not is_plain)

    def _trained_modules(self) -> list[nn.Module]:
        return self._own_modules()

    def on_device(self, batch: Any) -> Tree:
        """A Batch or tensor as a plain tree on the learner's device."""
        tree = as_dict(batch)
        return tree if self._is_on_cpu else map_leaves(lambda x: x.to(self.device), tree)

    def normal(self, *shape: int) -> Tensor:
        """Standard normal noise from the learner's own generator."""
        noise = torch.from_numpy(self.rng.standard_normal(shape, np.float32))
        return noise if self._is_on_cpu else noise.to(self.device)

    def reset_optimizers(self) -> None:
        for optimizer in optimizers_of(self):
            optimizer.reset()

    # Saving

    def weights(self) -> dict[str, Tensor]:
        """The `state_dict` without optimisers and generators: networks, targets, normaliser."""
        return weights_of(self)

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        """Load `weights` in place. Nothing changes if they do not fit."""
        require_fitting_weights(weights, self.weights())
        self.load_state_dict(weights, strict=False)
