"""Counts what would make the host wait for a GPU, on any device."""

from collections import Counter

import torch
from torch.overrides import TorchFunctionMode

_READS = {
    *("item", "tolist", "numpy", "cpu", "__array__", "__bool__", "__int__", "__float__"),
    *("__index__", "__contains__", "nonzero", "argwhere", "masked_select", "unique", "equal"),
}


class HostReads(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        if name in _READS or (name == "where" and len(args) == 1):
            self.counts[name] += 1
        elif name in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else [args[1]]
            if any(torch.is_tensor(x) and (x.dtype == torch.bool or not x.dim()) for x in indices):
                self.counts["mask"] += 1
        return func(*args, **(kwargs or {}))
