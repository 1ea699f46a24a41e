"""A base for what must hold wherever a policy acts, such as a shield or an action decoder."""

from typing import Any

import numpy as np
from gymnasium import Space
from torch import Tensor

from rlweave.framework.batch import Batch
from rlweave.framework.errors import ConfigError
from rlweave.framework.tree import Tree
from rlweave.policies.core.learner import Opts
from rlweave.policies.core.marks import ignores_padding
from rlweave.policies.core.options import NetworkOptions
from rlweave.policies.core.policy import Choice, Policy
from rlweave.policies.nn.observations import Preprocessor


class PolicyWrapper(Policy[Opts]):
    """Acts as `inner` does. Override `choose`, and the change holds in training, evaluation,
    `act` and export.

    A wrapper with networks of its own builds them as any policy does, and writes `update`. Then
    `learn` trains those, and `inner` needs a trainer too. Without `update`, it trains `inner`.
    The two share one observation normaliser.
    """

    inner: Any

    def __init__(
        self,
        inner: Policy[Any],
        defaults: Opts | None = None,
        *,
        action_space: Space | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(inner, Policy):
            raise ConfigError(f"a wrapper takes a subclass of Policy, not {type(inner).__name__}")
        vars(self)["_shared"] = (inner.prepare,)  # no module can be assigned yet
        super().__init__(
            inner.observation_space,
            inner.action_space if action_space is None else action_space,
            defaults or NetworkOptions(),  # type: ignore[arg-type]
            **{"seed": inner.seed, "device": inner.device, **options},
        )
        if self.options.read_as:
            raise ConfigError(
                "a wrapper reads observations as its inner policy does; give that read_as"
            )
        self.inner = inner
        self.noise_size, self.state_size = inner.noise_size, inner.state_size
        keys = inner.acting_keys
        if type(self).choose is not PolicyWrapper.choose:  # it may read keys of its own
            own = getattr(self.options, "actor_keys", ())
            keys = own and keys and tuple(dict.fromkeys([*keys, *own]))
        self._act_on(keys)
        self._explores_by |= inner._explores_by
        self._acting = inner._acting  # so a wrapper that changes nothing explores as `inner` does
        # For its own updates. With one seed, the two would otherwise draw the same noise.
        self.rng.bit_generator.state = inner.rng.bit_generator.jumped().state  # type: ignore[attr-defined]
        if not self._learns_itself():
            vars(self)["reads"] = inner.reads
            if defaults is None and self.options != NetworkOptions():
                raise ConfigError(
                    f"{type(self).__name__} trains no networks of its own, so options such as "
                    "learning_rate would have no effect; give these to the inner policy"
                )
        # The inner policy's Q-function takes its own actions, not those of another space.
        self._passed_on = ("values", "q_values") if action_space is None else ("values",)

    def _make_preprocessor(self) -> Preprocessor:
        return vars(self).pop("_shared")[0]

    @property
    def gamma(self) -> float:
        return self.inner.gamma

    @property
    def knows_values(self) -> bool:
        return self.inner.knows_values

    def __getattr__(self, name: str) -> Any:
        # The estimators look for these, so a wrapper has each only if its inner policy does.
        is_passed_on = name in vars(self).get("_passed_on", ())
        return getattr(self.inner, name) if is_passed_on else super().__getattr__(name)

    def draw_noise(self, rng: np.random.Generator, rows: int, **exploration: Any) -> Any:
        return self.inner.draw_noise(rng, rows, **exploration)

    def choose(self, obs: Tree, noise: Tensor, mask: Tensor | None, state: Tensor | None) -> Choice:
        return self.inner.choose(obs, noise, mask, state)

    def _refresh_normalizers(self, obs: Tree) -> None:
        self.inner._refresh_normalizers(obs)  # they follow the inner policy's updates

    def fit_normalizer(self, obs: Any) -> None:
        self.inner.fit_normalizer(obs)

    def refresh_normalizer(self, obs: Any) -> None:
        self.inner.refresh_normalizer(obs)

    @property
    def takes_padding(self) -> bool:
        if self._learns_itself() or type(self).learn is not PolicyWrapper.learn:
            return super().takes_padding
        return self.inner.takes_padding

    def _learns_itself(self) -> bool:
        return type(self).update is not Policy.update

    @ignores_padding
    def learn(self, batch: Any, **scheduled: float) -> Batch:
        learn = super().learn if self._learns_itself() else self.inner.learn
        return learn(batch, **scheduled)

    def blueprint(self) -> dict[str, Any]:
        inner = self.inner.blueprint()
        return (
            super().blueprint() | {"inner": inner} | ({} if inner["policy"] else {"policy": None})
        )
