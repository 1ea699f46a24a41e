"""Ways to change rlweave before a run is built, for `accel.py`. Each is one function."""

from functools import partial
from importlib import import_module
from typing import Any


def _switch(module: str, **values: Any) -> None:
    found = import_module(f"rlweave.policies.accel.{module}")
    for name, value in values.items():
        getattr(found, name)  # so that a renamed piece is not left on unnoticed
        setattr(found, name, value)


def _with_own_parts() -> None:
    """An actor of a user's class, with the stock one's layers, and a loss that runs it again."""
    from torch import Tensor, nn

    from rlweave.recipes import ppo

    class Actor(nn.Module):
        def __init__(self, inputs: int, outputs: int) -> None:
            super().__init__()
            self.first, self.second = nn.Linear(inputs, 64), nn.Linear(64, 64)
            self.last = nn.Linear(64, outputs)

        def forward(self, x: Tensor) -> Tensor:
            return self.last(self.second(self.first(x).tanh()).tanh())

    def small_outputs(policy: Any, batch: dict[str, Tensor]) -> Tensor:
        return 1e-3 * policy.actor(batch["obs"]).square().mean()

    def make(observations: Any, actions: Any, **options: Any) -> Any:
        actor = Actor(observations.shape[0], int(getattr(actions, "n", 0)) or actions.shape[0])
        return stock(observations, actions, actor=actor, extra_loss=small_outputs, **options)

    stock, ppo.PPOPolicy = ppo.PPOPolicy, make


VARIANTS = {
    "own-parts": _with_own_parts,
    "no-recording": partial(_switch, "api", record=lambda f, inputs: (f(*inputs), None)),
    "no-shortcut": partial(_switch, "compiling", watch_reads=lambda *_, **__: None),
    "no-replay": partial(_switch, "replaying", _runs_only_kernels=lambda call: False),
    "no-products": partial(_switch, "products", _LANES={}),
    "no-adam": partial(_switch, "stepping", _ADAMS=()),
}
