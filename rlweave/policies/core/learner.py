"""What anything that trains networks shares: building them, the update step and saving."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import itemgetter
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from rlweave.envs.spaces import BoxToNormalize, Codec
from rlweave.framework.batch import Batch, as_arrays, as_batch, as_dict
from rlweave.framework.devices import may_use_bfloat16, to_device, usable_device
from rlweave.framework.edits import Stretch
from rlweave.framework.errors import ConfigError
from rlweave.framework.options import Natural, Options, check
from rlweave.framework.tree import Tree, first_leaf, leaf_at, map_leaves
from rlweave.policies.core import saving, speed
from rlweave.policies.core.acting import Progress
from rlweave.policies.core.dial import Dial
from rlweave.policies.core.documenting import KeywordsDoc
from rlweave.policies.core.extra_state import reset
from rlweave.policies.core.marks import ignores_padding
from rlweave.policies.core.memory import as_rows, by_sequence
from rlweave.policies.core.optimizer import Optimizer
from rlweave.policies.core.options import NetworkOptions, settled_keys
from rlweave.policies.core.peers import Peers
from rlweave.policies.core.structure import EXTRA_LOSSES, Structure
from rlweave.policies.core.updating import Updater
from rlweave.policies.core.value_scale import ValueScale
from rlweave.policies.nn.networks import mlp, output_width
from rlweave.policies.nn.noise import DeviceGenerator, normal_noise
from rlweave.policies.nn.observations import Encoder, Pick, Preprocessor
from rlweave.policies.watch import untraced

Opts = TypeVar("Opts", bound=NetworkOptions)


def _then_taking_stock(init: Callable[..., None]) -> Callable[..., None]:
    """Later changes to a learner are measured against what its last constructor left."""

    @functools.wraps(init)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        if type(self).__init__ is wrapped:
            known = {"seed", "device", "compile", *EXTRA_LOSSES, *self.options.to_dict()}
            given = [*args, *(value for name, value in kwargs.items() if name not in known)]
            # A file holds the spaces, the options and an inner policy, and no other argument.
            inner = getattr(self, "inner", None)
            self._was_given_more = any(
                not isinstance(x, Space | Options | None) and x is not inner for x in given
            )
            self._finish_building()

    return wrapped


class Learner(nn.Module, Generic[Opts]):
    """A base for what `trainer` trains. A subclass builds networks and writes `update`.

    That is plain PyTorch on nested dicts of tensors. Further keywords replace fields of `defaults`;
    `optimizer` may also be a factory. The `state_dict` holds optimisers and generators too.
    """

    reads: ClassVar[tuple[str, ...]] = ()  # estimated fields of a batch, for the wiring check
    _run_as_python: ClassVar[tuple[str, ...]] = ("learn", "update_inputs")  # even if it compiles
    _was_given_more: bool

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        cls.__doc__ = KeywordsDoc(vars(cls).get("__doc__"))  # type: ignore[assignment]
        if "__init__" in vars(cls):
            cls.__init__ = _then_taking_stock(cls.__init__)  # type: ignore[method-assign]

    @_then_taking_stock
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
        self._factory = options.pop("optimizer") if callable(options.get("optimizer")) else None
        if isinstance(observation_space, BoxToNormalize):
            options |= {k: True for k in ["normalize_observations"] if k in defaults.to_dict()}
        asked = defaults.merged(options)
        self.options: Opts = asked.merged(settled_keys(observation_space, asked))
        self.seed = check("seed", seed, Natural)
        self.device = usable_device(device)
        self._is_on_cpu = self.device.type == "cpu"
        self._compiles = compile and speed.may_compile(self.device)
        self.observation_space, self.observations = observation_space, Codec(observation_space)
        self.prepare = self._make_preprocessor()
        self.progress = Progress(seed, stream=3)
        self.rng = self.progress.rng
        self._normalizers = self.prepare.normalizers()
        self._is_reduced = self.options.precision == "bfloat16" and may_use_bfloat16(self.device)
        self.peers = Peers()
        self.value_scale = ValueScale(
            self.options, self.peers, self.device, "returns" in self.reads
        )
        self._structure = Structure(self)
        self._updater = Updater(self, self._compiles)
        saving.install(self)

    # Building

    def _finish_building(self) -> None:
        self._structure.mark_built()

    def _make_preprocessor(self) -> Preprocessor:
        normalize = getattr(self.options, "normalize_observations", False)
        return Preprocessor(self.observations, normalize, self.options.read_as)

    @contextmanager
    def building(self) -> Iterator[None]:
        """Make networks inside this block, and optimisers and targets after it.

        Their weights depend on `seed` alone, and torch's global generator is left as it was.
        """
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            yield
        self.to(self.device)

    def make_encoder(
        self, given: nn.Module | None, keys: Sequence[str] | None = None
    ) -> tuple[nn.Module, int]:
        """The user's encoder or the default one, and the width of its features.

        With `keys`, it sees only those of a Dict observation. A policy whose networks all act, and
        so has no `critic_keys`, has its `actor_keys` for the default.
        """
        if keys is None:
            has_critic = hasattr(self.options, "critic_keys")
            keys = () if has_critic else getattr(self.options, "actor_keys", ())
        encoder = Encoder(self.prepare, keys, reduced=self._is_reduced) if given is None else given
        if keys and isinstance(given, nn.Module):
            encoder = nn.Sequential(Pick(keys), given)
        return encoder, output_width("encoder", encoder, self.prepare.dummy())

    def make_head(self, name: str, given: nn.Module | None, inputs: int, outputs: int) -> Any:
        """The user's network, checked, or else an MLP."""
        if given is None:
            hidden, activation = self.options.hidden_sizes, self.options.activation
            return mlp(inputs, hidden, outputs, activation, reduced=self._is_reduced)
        output_width(name, given, torch.zeros(2, inputs), outputs)
        return given

    def dial(self, name: str, default: float) -> Dial:
        """A number in the update that `learn(batch, name=…)` may set, as schedules do."""
        return self._updater.dial(name, default)

    def make_optimizer(self, *parts: Any, rate: str = "learning_rate") -> Optimizer:
        """An optimiser for the modules and parameters among `parts`, at the option `rate`."""
        rate = "learning_rate" if getattr(self.options, rate) is None else rate
        how: Any = {"rate_name": rate, "factory": self._factory, "compile": self._compiles}
        return Optimizer(parts, self.options, self.device, **how)

    def compiled(self, method: Callable[..., dict[str, Tensor]]) -> Callable[..., Any]:
        """Another method of the form of `update`, compiled if this learner compiles."""
        return speed.compiled(method, self.device) if self._compiles else method

    @untraced
    def paths(self) -> dict[str, str]:
        """How its work has last run, eagerly or on a fast path, and why. A profile prints them."""
        return {"update": self._updater.path}

    def begin_stretch(self, stretch: Stretch) -> None:
        """A loop says that its own steps will make no edits."""
        self._structure.begin(stretch)

    def train(self, mode: bool = True) -> Self:
        """Stays in eval mode: modules are in training mode only inside `update`."""
        return super().train(mode and "_structure" in vars(self) and self._structure.is_busy)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if hasattr(value, "load_state_dict") and "_structure" in vars(self):
            self._structure.expire()  # it may be an optimiser in place of another

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        # Behind `to`, `cuda`, `half` and the rest. Dials and optimisers would be left behind.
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
        self.progress.counts_batches = False
        for path, normalizer in self._normalizers:
            normalizer.count(rows := leaf_at(as_arrays(obs), path))
            normalizer.refresh(rows)

    def _follow_batch(self, batch: dict[str, Any]) -> None:
        """Before the first update; and before each, if the normaliser has only batches to go by."""
        progress, normalizers = self.progress, self._normalizers
        progress.counts_batches |= not normalizers[0][1].moments.count
        if progress.counts_batches:
            self.check_batch(batch)
        shapes = {leaf.path: leaf.shape for leaf in self.observations.leaves}
        for path, normalizer in normalizers:
            if progress.counts_batches:
                normalizer.count(leaf_at(batch["obs"], path).reshape(-1, *shapes[path]))
            # An on-policy learner must see its rollout as it did when it acted.
            is_due = progress.counts_batches or not progress.updates
            if is_due and not getattr(self, "inner", self).is_on_policy:
                normalizer.refresh(None)

    @untraced
    def chunks(self, obs: Any, size: int) -> Iterator[Tree]:
        """Rows of observations on the device, `size` at a time, to bound what images take."""
        self._structure.refresh()
        self.require_rows(given := as_dict(as_batch(obs)))
        for first in range(0, len(first_leaf(given)), size):
            rows = map_leaves(itemgetter(slice(first, first + size)), given)
            yield self.on_device(as_batch(rows))

    def require_rows(self, obs: Tree) -> None:
        """Refuse anything but a flat batch of this learner's observations."""
        for leaf in self.observations.leaves:
            if (shape := leaf_at(obs, leaf.path).shape)[1:] != leaf.shape:
                raise ConfigError(
                    f"{leaf.name} is {list(shape)} in the batch, and {type(self).__name__} takes "
                    f"rows of {list(leaf.shape)} from its own environment; in a pipeline, feed it "
                    "by epochs or data_fetcher"
                )

    # Learning

    @property
    def is_on_policy(self) -> bool:
        """If so, its modules stay in eval mode in updates too, to give what they gave in acting."""
        return "advantage" in self.reads

    @property
    def takes_padding(self) -> bool:
        """Whether all that would see a minibatch's padding leaves it out."""
        self._structure.refresh()
        kind, own = type(self), vars(self)
        if not (hasattr(kind.update, "ignores_padding") and hasattr(kind.learn, "ignores_padding")):
            return False
        has_extra = any(
            own.get(x) is not None or x in self._structure.modules for x in EXTRA_LOSSES
        )
        return not (has_extra or self._structure.mode.has_batch_statistics)

    @property
    def unread_fields(self) -> tuple[str, ...]:
        """Fields that `epochs` need not gather for it. A subclass gets all, unless it says so."""
        is_extended = any(getattr(self, name, None) is not None for name in EXTRA_LOSSES)
        if is_extended or any(hasattr(type(self), x) for x, y in vars(self).items() if callable(y)):
            return ()
        return vars(type(self)).get("ignores", ())

    def is_due(self, period: int, *, throughout: bool = False) -> bool:
        """Whether the next update ends a `period` of optimiser steps.

        With `accumulate`, `throughout` makes that hold for all the updates of that step.
        """
        steps, done = divmod(self.progress.updates, self.options.accumulate)
        return (steps + 1) % period == 0 and (throughout or done + 1 == self.options.accumulate)

    def update_inputs(self, rows: int) -> tuple[Any, ...]:
        """Draw noise and set dials for the next update. Returns its arguments after the batch."""
        return ()

    def update(self, batch: dict[str, Any], *inputs: Any) -> dict[str, Tensor]:
        """One update. Returns numbers to log and, for prioritised replay, `priority` [batch]."""
        raise NotImplementedError

    @ignores_padding
    def learn(self, batch: Any, **scheduled: float) -> Batch:
        """Update once. Keywords, such as `learning_rate`, hold for this call only."""
        if isinstance(batch, int | float):
            raise ConfigError(
                f"learn makes one update on a batch, not {batch:,} steps; to train, run a Task "
                "with a collector and a trainer, and give task.run the max_env_steps"
            )
        given = self.on_device(batch)
        rows = self._rows_of(given) if "learned" in given else given
        if self.peers.is_alone:
            output = self._updater(rows, scheduled)
        else:
            output = self.peers.update(self, rows, scheduled)
        return as_batch(output if rows is given else by_sequence(output, len(given["learned"])))

    def _rows_of(self, sequences: dict[str, Any]) -> dict[str, Any]:
        rows, scale = as_rows(self, sequences), self.prepare.last_reward
        if scale is not None and "seen_reward" not in sequences:  # it has not met these in acting
            scale.count(sequences["reward"].gather(1, sequences["learned"]).reshape(-1, 1))
            scale.refresh(None)
        return rows

    def check_batch(self, batch: dict[str, Any]) -> None:
        """Before the first update, refuse mistakes that would be silent or cryptic in it."""
        self._require_fields(batch)
        if self.progress.counts_batches and "obs" not in batch:
            raise ConfigError(
                f"{type(self).__name__} normalises observations, but has seen none and finds no "
                "obs in the batch; call its fit_normalizer(obs) first"
            )

    def _require_fields(self, batch: dict[str, Any], *more: str) -> None:
        if missing := [field for field in (*more, *self.reads) if field not in batch]:
            raise ConfigError(
                f"{type(self).__name__} learns from {', '.join(missing)}, which the batch lacks; "
                "advantages and returns come from gae_estimator or monte_carlo_estimator, "
                "followed by epochs"
            )

    def on_device(self, batch: Any) -> Tree:
        """A Batch or tensor as a plain tree on the learner's device."""
        tree = as_dict(batch)
        if self._is_on_cpu and not self.keeps_tensors:
            return tree
        return map_leaves(functools.partial(to_device, device=self.device), tree)

    @property
    def keeps_tensors(self) -> bool:
        """Whether it collects from a tensor simulator. If so, `learn` should read nothing back."""
        return self.progress.keeps_tensors

    def normal(self, *shape: int) -> Tensor:
        """Standard normal noise from the learner's own generator."""
        if self.progress.keeps_tensors:
            return normal_noise(DeviceGenerator(self.rng, self.device), shape)
        noise = torch.from_numpy(self.rng.standard_normal(shape, np.float32))
        return noise if self._is_on_cpu else to_device(noise, self.device)

    def reset_optimizers(self) -> None:
        """Put every optimiser and scheduler that it holds back to its beginning."""
        self._structure.rescan()
        reset(self._structure.held.values(), self._structure.beginnings)
        for inner in self._structure.learners.values():
            inner.reset_optimizers()

    # Saving

    def weights(self) -> dict[str, Tensor]:
        """The `state_dict` without optimisers and generators: networks, targets, normaliser."""
        return saving.weights_of(self)

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        """Load `weights` in place. Nothing changes if they do not fit."""
        saving.load_weights(self, weights)
