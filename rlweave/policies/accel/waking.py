"""Keeps an Intel processor's wide multipliers awake between an update's large products.

After 0.7 ms without wide multiplications, a core with AVX-512 throttles the next ones for about as
long. A few multiplications restart that clock.
"""

import torch

from rlweave.policies.accel.processor import throttles
from rlweave.policies.accel.products import empty_product

_LEAST_TERMS = 2**24  # smaller products lose less than it costs to keep them quick


class KeepAwake:
    """Call it between products of so many `terms`. Where it would not pay, it does nothing.

    `in_c` is quicker, and needs a compiler.
    """

    def __init__(self, device: torch.device, terms: int, *, in_c: bool = False) -> None:
        is_worth_it = throttles() and device.type == "cpu" and terms >= _LEAST_TERMS
        self._zeros = torch.zeros(2, 32, 32, device=device) if is_worth_it else None
        self._in_c = in_c

    def __call__(self) -> None:
        if self._zeros is None or torch.compiler.is_compiling():
            return
        if self._in_c:
            empty_product()()
        elif torch.get_num_threads() > 1:  # a lone thread gains less than torch's call costs
            self._zeros.bmm(self._zeros)
