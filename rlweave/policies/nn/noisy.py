"""Layers with learned noise on their weights (Fortunato et al., ICLR 2018)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional


class NoisyLayer(nn.Module):
    """`layer`, plus what factorised normal noise on a linear map's weights would add to it."""

    def __init__(self, layer: nn.Module, inputs: int, outputs: int, scale: float) -> None:
        super().__init__()
        self.layer, self.inputs, self.noise_size = layer, inputs, inputs + outputs
        self.weight_std = nn.Parameter(torch.full((outputs, inputs), scale / math.sqrt(inputs)))
        self.bias_std = nn.Parameter(torch.full((outputs,), scale / math.sqrt(inputs)))

    def forward(self, x: Tensor, factors: Tensor) -> Tensor:
        before, after = factors[:, : self.inputs], factors[:, self.inputs :]
        added = functional.linear(x * before, self.weight_std, self.bias_std) * after
        return self.layer(x) + added


class NoisyNetwork(nn.Module):
    """Layers in a row, of which the `NoisyLayer` layers take their noise from an argument.

    That is standard normal, [batch or 1, noise_size]. Zeros give the mean network.
    """

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.noise_size = sum(x.noise_size for x in layers if isinstance(x, NoisyLayer))

    def forward(self, x: Tensor, noise: Tensor) -> Tensor:
        factors, used = noise / noise.abs().clamp(min=1e-12).sqrt(), 0  # sign(ε)·√|ε|
        for layer in self.layers:
            if isinstance(layer, NoisyLayer):
                x = layer(x, factors[:, used : used + layer.noise_size])
                used += layer.noise_size
            else:
                x = layer(x)
        return x
