"""Where a learner's networks live, and what that hardware can do."""

import warnings

import torch

from rlweave.framework.errors import ConfigError, RlweaveWarning


def usable_device(name: str | torch.device) -> torch.device:
    try:
        probe = torch.zeros(1, device=name)
        probe.cpu()  # "meta" makes tensors, but holds no numbers
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise ConfigError(f"cannot use the device {str(name)!r} ({reason}); use 'cpu'") from error
    return probe.device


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
