"""Normalisation inside networks, which can stand in for a target network."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional


class BatchRenorm(nn.Module):
    """Batch renormalisation of [batch, features] (Ioffe, NeurIPS 2017).

    For `warm_up` training passes it is batch normalisation. After that it corrects the batch's
    statistics towards the running ones, so that training and acting see the same function.
    """

    track_running_stats = True
    running_mean: Tensor
    running_var: Tensor
    passes: Tensor

    def __init__(
        self, features: int, *, momentum: float = 0.01, eps: float = 1e-3, warm_up: int = 100_000
    ) -> None:
        super().__init__()
        self.momentum, self.eps, self.warm_up = momentum, eps, warm_up
        self.weight = nn.Parameter(torch.ones(features))
        self.bias = nn.Parameter(torch.zeros(features))
        self.register_buffer("running_mean", torch.zeros(features))
        self.register_buffer("running_var", torch.ones(features))
        self.register_buffer("passes", torch.tensor(0))

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            statistics = self.running_mean, self.running_var
            return functional.batch_norm(x, *statistics, self.weight, self.bias, eps=self.eps)
        mean = x.mean(0)
        centred = x - mean
        variance = (centred * centred).sum(0) / max(len(x) - 1, 1)
        inverse_std = (variance + self.eps).rsqrt()
        with torch.no_grad():
            is_warm, inverse = self.passes > self.warm_up, (self.running_var + self.eps).rsqrt()
            r = torch.where(is_warm, (inverse / inverse_std).clamp(1 / 3, 3.0), 1.0)
            d = torch.where(is_warm, ((mean - self.running_mean) * inverse).clamp(-5.0, 5.0), 0.0)
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(variance, self.momentum)
            self.passes.add_(1)
        return centred * (inverse_std * r * self.weight) + (d * self.weight + self.bias)


@contextmanager
def running_statistics(network: nn.Module) -> Iterator[None]:
    """Inside this block, the network's batch norms use their running statistics and keep them."""
    layers = [x for x in network.modules() if hasattr(x, "track_running_stats") and x.training]
    for layer in layers:
        layer.training = False
    try:
        yield
    finally:
        for layer in layers:
            layer.training = True


def add_layer_norms(network: nn.Module) -> None:
    """Normalise each linear or convolutional layer that an activation follows, in place."""
    for row in [x for x in network.modules() if isinstance(x, nn.Sequential)]:
        for k in reversed(range(len(row) - 1)):
            if isinstance(layer := row[k], nn.Linear):
                row.insert(k + 1, nn.LayerNorm(layer.out_features))
            elif isinstance(layer, nn.Conv2d):
                row.insert(k + 1, nn.GroupNorm(1, layer.out_channels))
