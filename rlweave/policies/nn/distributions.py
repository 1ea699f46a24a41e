"""Action distributions. Noise is an argument, so every path draws the same random numbers."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from rlweave.policies.nn.actions import ActionLayout

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class ActionDistribution:
    """Independent categoricals for an action's choices, and normals for its reals.

    A sample is a dict with `choice` [batch, choices] and `real` [batch, reals], where they exist.
    """

    def __init__(
        self, layout: ActionLayout, output: Tensor, log_std: Tensor | None, mask: Tensor | None
    ) -> None:
        self.layout = layout
        self.log_probs: Tensor | None = None  # [batch, choices, widest]
        self.mean: Tensor | None = None  # [batch, reals]
        if layout.choices:
            logits = output[:, : layout.logits] if layout.reals else output
            self.log_probs = layout.by_choice(logits, mask).log_softmax(2)
        if log_std is not None:
            self.mean = output[:, layout.logits :] if layout.choices else output
            self.std = log_std.exp()
            self._log_width = log_std.sum(0) + _HALF_LOG_2PI * layout.reals  # Σ log(σ·√2π)

    def sample(self, noise: Tensor) -> dict[str, Tensor]:
        """`noise` is Gumbel for each logit, then normal for each real. Zeros give the mode."""
        sample, layout = {}, self.layout
        if self.log_probs is not None:
            gumbel = layout.by_choice(noise[:, : layout.logits] if layout.reals else noise, None)
            sample["choice"] = (self.log_probs + gumbel).argmax(2)
        if self.mean is not None:
            normal = noise[:, layout.logits :] if layout.choices else noise
            sample["real"] = self.mean + self.std * normal
        return sample

    def log_prob(self, sample: dict[str, Tensor]) -> Tensor:
        terms = []
        if self.log_probs is not None:
            terms.append(self.log_probs.gather(2, sample["choice"].unsqueeze(2)).sum((1, 2)))
        if self.mean is not None:
            z = (sample["real"] - self.mean) / self.std
            terms.append((z * z).sum(1) * -0.5 - self._log_width)
        return sum(terms[1:], terms[0])

    def entropy(self) -> Tensor:
        terms = []
        if self.log_probs is not None:
            terms.append(-(self.log_probs.exp() * self.log_probs).sum((1, 2)))
        if self.mean is not None:
            terms.append((self._log_width + 0.5 * self.layout.reals).expand(self.mean.shape[0]))
        return sum(terms[1:], terms[0])


def squashed_normal(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """tanh(mean + std·noise), and its log-density (Haarnoja et al., ICML 2018, appendix C)."""
    raw = mean + log_std.exp() * noise
    # log(1 − tanh²x) = log 4 − 2·log(eˣ + e⁻ˣ), which stays finite where tanh rounds to 1.
    log_sum = raw.add(functional.softplus(raw, beta=-2), alpha=-2)
    terms = log_std.add(noise * noise, alpha=0.5).add(log_sum, alpha=-2)
    return torch.tanh(raw), -(_HALF_LOG_2PI + math.log(4)) * noise.shape[1] - terms.sum(1)
