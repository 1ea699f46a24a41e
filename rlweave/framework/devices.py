"""What lets one piece of code serve NumPy arrays, and tensors on any device."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlweave.framework.errors import ConfigError, RlweaveWarning

_MOST_PINNED_BYTES = 1 << 28  # torch keeps pinned memory, and a resume brings whole buffers


def usable_device(name: str | torch.device) -> torch.device:
    """With its index, as tensors report it."""
    try:
        probe = torch.zeros(1, device=name)
        probe.cpu()  # "meta" makes tensors, but holds no numbers
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise ConfigError(f"cannot use the device {str(name)!r} ({reason}); use 'cpu'") from error
    return probe.device


def to_device(values: Any, device: torch.device) -> Tensor:
    """An array or tensor on the device, in its own dtype. The host does not wait for the copy."""
    tensor = values if isinstance(values, Tensor) else torch.as_tensor(values, device="cpu")
    if tensor.device == device:  # `to` takes a microsecond to find that out
        return tensor
    if device.type == "cuda" and tensor.is_cpu and tensor.nbytes <= _MOST_PINNED_BYTES:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def to_device_of(values: Any, other: Any) -> Any:
    """`values` where `other` is: as an array, or as a tensor on its device."""
    if isinstance(other, Tensor):
        return to_device(values, other.device)
    return values.numpy(force=True) if isinstance(values, Tensor) else values


def take(values: Any, rows: Any) -> Any:
    """A copy of these rows. Their numbers must be on the device of the values."""
    if type(values) is np.ndarray:
        return values.take(rows, 0)
    return values.index_select(0, rows) if rows.dim() == 1 else values[rows]


def zeros(shape: tuple[int, ...], dtype: Any, device: torch.device | None) -> Any:
    """An array or, given a device, a tensor there. float64 stands for the `widest` dtype."""
    if device is None:
        return np.zeros(shape, dtype)
    if device.type == "cpu":  # NumPy's take no memory until they are written
        return torch.from_numpy(np.zeros(shape, dtype))
    own = widest(device) if dtype == np.float64 else torch_dtype(dtype)
    return torch.zeros(shape, dtype=own, device=device)


def dtype_of(values: Any) -> np.dtype:
    """NumPy's name for the dtype of an array or a tensor."""
    if not isinstance(values, Tensor):
        return values.dtype
    name = str(values.dtype).removeprefix("torch.")
    return np.dtype(np.float32 if name == "bfloat16" else name)


def torch_dtype(dtype: Any) -> torch.dtype:
    return torch.from_numpy(np.zeros(0, dtype)).dtype


def widest(device: torch.device) -> torch.dtype:
    """The dtype for sums that must not drift."""
    return torch.float32 if device.type == "mps" else torch.float64


def widened(values: Any) -> Any:
    """A copy of an array or a tensor, in float64 where the device has that."""
    if isinstance(values, Tensor):
        return values.to(widest(values.device), copy=True)
    return values.astype(np.float64)


def torch_generator(rng: np.random.Generator, device: torch.device) -> torch.Generator:
    """For one draw on the device. `rng` seeds it, so a state saved on one device fits any other."""
    return torch.Generator(device).manual_seed(rng.bit_generator.random_raw() >> 1)


def torch_state(seed: int) -> Tensor:
    """A first state for `with_torch_state`."""
    return torch.Generator().manual_seed(seed).get_state()


def with_torch_state(
    state: Tensor, device: torch.device, function: Callable[..., Any], *inputs: Any
) -> tuple[Any, Tensor]:
    """Call it with `state` in place of torch's global random state. Also gives the state after."""
    generator = torch.default_generator
    outside = generator.get_state()
    generator.set_state(state)
    try:
        if device.type == "cpu":
            return function(*inputs), generator.get_state()
        with torch.random.fork_rng([device], device_type=device.type):
            # Seeded from the CPU's generator, so that one stored state serves any device.
            seed = int(torch.randint(2**62, (), device="cpu"))  # the default may be another
            seeded = torch.Generator(device).manual_seed(seed)
            torch.get_device_module(device).set_rng_state(seeded.get_state(), device)
            return function(*inputs), generator.get_state()
    finally:
        generator.set_state(outside)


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
