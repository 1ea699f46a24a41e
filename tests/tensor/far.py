"""A stand-in for a GPU: "meta" tensors, with their numbers kept aside on the CPU.

As on a GPU, they do not mix with the host's tensors, and NumPy cannot view them. It says nothing
of kernels, streams or CUDA graphs.
"""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

FAR = "meta"
aten = torch.ops.aten
_MAY_MIX = {aten.copy_, aten.index, aten.index_put_, aten._index_put_impl_, aten.index_put}


class _Numbers(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.near, self.far = {}, {}  # storages, each by the other's identity
        self.uploads = []  # the dtype and shape of each tensor that was sent over

    def _near(self, x):
        if not x.is_meta:
            return x
        storage = self.near[x.untyped_storage()._cdata]
        return torch.empty(0, dtype=x.dtype).set_(storage, x.storage_offset(), x.shape, x.stride())

    def _far(self, x):
        near = x.untyped_storage()
        if near._cdata not in self.far:
            far = self.far[near._cdata] = torch.UntypedStorage(near.nbytes(), device=FAR)
            self.near[far._cdata] = near
        made = torch.empty(0, dtype=x.dtype, device=FAR)
        return made.set_(self.far[near._cdata], x.storage_offset(), x.shape, x.stride())

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        has_far, target = any(x.is_meta for x in given), kwargs.get("device")
        goes_far = has_far if target is None else target.type == FAR
        if not (has_far or goes_far):
            return func(*args, **kwargs)
        if has_far and any(x.is_cpu and x.dim() for x in given):
            may_mix = func.overloadpacket in _MAY_MIX and (
                given[0].is_meta or func is aten.copy_.default
            )
            assert may_mix, f"{func} mixes devices"
        if func is aten._to_copy.default and not has_far:
            self.uploads.append((given[0].dtype, tuple(given[0].shape)))
        pairs = []

        def near(x):
            pairs.append((self._near(x), x))
            return pairs[-1][0]

        args, kwargs = tree_map_only(torch.Tensor, near, (args, kwargs))
        result = func(*args, **kwargs | ({} if target is None else {"device": torch.device("cpu")}))

        def back(x):
            same = next((original for own, original in pairs if own is x), None)
            return same if same is not None else self._far(x) if goes_far else x

        return tree_map_only(torch.Tensor, back, result)


class _Literals(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and str(kwargs.get("device")) == FAR:
            return func(*args, **kwargs | {"device": "cpu"}).to(FAR)  # torch would drop the numbers
        return func(*args, **kwargs)


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        pass


@pytest.fixture
def same_noise(monkeypatch):
    """The CPU draws its noise from torch, as a device does, however little it needs."""
    monkeypatch.setattr("rlweave.policies.nn.noise._FEW", 0)


@contextmanager
def far_device():
    with ExitStack() as stack:
        module = SimpleNamespace(set_rng_state=lambda state, device: None)
        stack.enter_context(mock.patch("torch.Generator", _Generator))
        stack.enter_context(mock.patch("torch.get_device_module", lambda device: module))
        stack.enter_context(_Literals())
        yield stack.enter_context(_Numbers())
