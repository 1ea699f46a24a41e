"""Facts about the processor, and torch's products on it, that decide which way is quickest."""

import torch

# MKL takes up to six times as long over a product with fewer columns than this, and many rows,
# as over its transpose.
THIN = 32


def is_amd() -> bool:
    return bool(torch.cpu.get_capabilities().get("sse4a"))  # no other maker's processors have it
