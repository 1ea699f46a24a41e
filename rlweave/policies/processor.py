"""Facts about the processor, and torch's products on it, that decide which way is quickest."""

import torch

# MKL takes up to six times as long over a product with fewer columns than this, and many rows,
# as over its transpose.
THIN = 32
_LEAST_THROTTLED_TERMS = 2**24  # smaller products lose less than it costs to keep them quick


def is_amd() -> bool:
    return bool(torch.cpu.get_capabilities().get("sse4a"))  # no other maker's processors have it


class KeepAwake:
    """A tiny product on torch's threads, for between the large ones of an eager update.

    After 0.7 ms without wide multiplications, an Intel core with AVX-512 throttles the next ones
    for about as long. Calling this restarts that clock. Elsewhere, and compiled, it does nothing.
    `terms` counts the multiplications in the largest product.
    """

    def __init__(self, device: torch.device, terms: int) -> None:
        throttles = torch.backends.cpu.get_cpu_capability() == "AVX512" and not is_amd()
        is_worth_it = throttles and device.type == "cpu" and terms >= _LEAST_THROTTLED_TERMS
        self._zeros = torch.zeros(2, 32, 32, device=device) if is_worth_it else None

    def __call__(self) -> None:
        if self._zeros is None or torch.compiler.is_compiling():
            return
        if torch.get_num_threads() > 1:  # a lone thread gains less than the call costs
            self._zeros.bmm(self._zeros)
