"""Facts about the processor, and torch's products on it, that decide which way is quickest."""

import torch

# MKL takes up to six times as long over a product with fewer columns than this, and many rows,
# as over its transpose.
THIN = 32


def is_amd() -> bool:
    return bool(torch.cpu.get_capabilities().get("sse4a"))  # no other maker's processors have it


def _is_wide() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def is_wide_amd() -> bool:
    """Zen 5 or later. Zen 4 has AVX-512 too, but takes its vectors in halves, at AVX2's rate."""
    return _is_wide() and is_amd() and bool(torch.cpu.get_capabilities().get("avx512_vp2intersect"))


def throttles() -> bool:
    """Whether wide multiplications are slow after a pause. On Intel's with AMX they are not."""
    return _is_wide() and not (is_amd() or torch.cpu.get_capabilities().get("amx_bf16"))
