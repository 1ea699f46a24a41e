"""All that `core` asks of this package."""

from rlweave.policies.accel.compiling import CompiledUpdate, obstacle
from rlweave.policies.accel.lowering import record
from rlweave.policies.accel.stepping import traced_step

__all__ = ["CompiledUpdate", "obstacle", "record", "traced_step"]
