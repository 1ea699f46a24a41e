"""The greedy choice among legal actions."""

import torch
from torch import Tensor


def best_legal(q: Tensor, mask: Tensor | None) -> Tensor:
    """[batch, 1]: where each row of `q` [batch, actions] is highest, among its legal actions."""
    return (q if mask is None else torch.where(mask, q, -torch.inf)).argmax(1, keepdim=True)
