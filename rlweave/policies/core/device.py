"""Where a learner's networks live."""

import torch

from rlweave.framework.errors import ConfigError


def usable_device(name: str | torch.device) -> torch.device:
    try:
        probe = torch.zeros(1, device=name)
        probe.cpu()  # "meta" makes tensors, but holds no numbers
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise ConfigError(f"cannot use the device {str(name)!r} ({reason}); use 'cpu'") from error
    return probe.device
