"""The networks of a conditional VAE over actions (HyAR: Li et al., ICLR 2022)."""

from typing import Any

import torch
from torch import Tensor, nn

from rlweave.policies.nn.networks import mlp, require_room_to_train


class Gated(nn.Module):
    """An MLP whose first layer is the product of two: one of its input, one of the condition."""

    def __init__(self, inputs: int, conditions: int, options: Any) -> None:
        super().__init__()
        sizes, activation = options.hidden_sizes, options.activation
        self.of_input = mlp(inputs, sizes[:1], 1, activation)[:-1]
        self.of_condition = mlp(conditions, sizes[:1], 1, activation)[:-1]
        reduced = options.precision == "bfloat16"
        self.trunk = mlp(1, sizes, 1, activation, reduced=reduced)[2:-1]

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        return self.trunk(self.of_input(x) * self.of_condition(condition))


class ActionVAE(nn.Module):
    """Encodes an action's parameters as z, and decodes z to them and to the change of state.

    `options` has `hidden_sizes`, `activation` and `precision`.
    """

    def __init__(
        self, parameters: int, latents: int, conditions: int, states: int, options: Any
    ) -> None:
        super().__init__()
        width = options.hidden_sizes[-1]
        require_room_to_train(2 * width * latents, {"latent_size": latents})
        self.encoder = Gated(parameters, conditions, options)
        self.posterior = nn.Linear(width, 2 * latents)
        self.decoder = Gated(latents, conditions, options)
        self.action_head = nn.Linear(width, parameters)
        self.change_head = mlp(width, [width], states, options.activation)

    def encode(self, parameters: Tensor, condition: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the log-deviation of z."""
        mean, log_std = self.posterior(self.encoder(parameters, condition)).chunk(2, 1)
        return mean, log_std.clamp(-8.0, 4.0)

    def decode(self, z: Tensor, condition: Tensor) -> Tensor:
        """The parameters, in ±1."""
        return self.action_head(self.decoder(z, condition)).tanh()

    def errors(
        self, z: Tensor, condition: Tensor, parameters: Tensor, change: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each row's mean squared error in the parameters, and in the change of state."""
        hidden = self.decoder(z, condition)
        misses = self.action_head(hidden).tanh() - parameters, self.change_head(hidden) - change
        return misses[0].square().mean(1), misses[1].square().mean(1)


class ChoiceTable(nn.Module):
    """A learned point in ±1 for each choice."""

    def __init__(self, choices: int, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(choices, size).uniform_(-1, 1))

    def forward(self, choice: Tensor) -> Tensor:
        return self.weight.index_select(0, choice).tanh()

    def closeness(self, point: Tensor) -> Tensor:
        """[batch, choices], highest at the nearest row: (‖point‖² − ‖point − row‖²) / 2."""
        rows = self.weight.tanh()
        return nn.functional.linear(point, rows, (rows * rows).sum(1) * -0.5)


def kl_from_standard_normal(mean: Tensor, log_std: Tensor) -> Tensor:
    """KL(N(mean, std²) ‖ N(0, 1)), element by element."""
    return (mean.square() + (2 * log_std).exp() - 1) / 2 - log_std
