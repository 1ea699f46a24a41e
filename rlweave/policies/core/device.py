"""What the hardware under a learner can do."""

import warnings

import torch

from rlweave.framework.errors import RlweaveWarning


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cpu":
        return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))
    return device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)


def may_use_bfloat16(device: torch.device) -> bool:
    """False, with a notice, where torch would emulate it at many times the cost of float32."""
    if not (has_it := has_bfloat16(device)):
        message = f"this {device.type} has no bfloat16, so the updates run in float32"
        warnings.warn(message, RlweaveWarning, stacklevel=2)
    return has_it
