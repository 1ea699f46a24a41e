"""Matrix products between fixed tensors, for compiled policies on x86 processors.

At the sizes of a policy's layers, torch's call takes a good part of a product's time. And after a
ReLU about half of the terms are zero, which the code in `kernels` skips.
"""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor

from rlweave.policies.accel.cxx import build

_LANES = {"AVX2": 8, "AVX512": 16}
_MOST_TERMS = 2**26  # past this, torch's blocking for the larger caches wins


def _kernel(lanes: int) -> Any:
    flags = f"-DLANES={lanes}", f"-DSPARSE_ROWS={_sparse_rows(lanes)}"
    return build("#include <float32.cpp>", "-fopenmp", *flags)


def bound_product(
    bias: Tensor | None, a: Tensor, b: Tensor, out: Tensor
) -> functools.partial[Any] | None:
    """A call that sets `out` to a·b + bias, or `None` if torch should do this product."""
    (rows, depth), columns = a.shape, b.shape[1]
    lanes = _LANES.get(torch.backends.cpu.get_cpu_capability())
    fits = out.dtype == torch.float32 and out.is_contiguous()
    fits &= bias is None or (bias.shape == (columns,) and bias.is_contiguous())
    fits &= 0 < rows * depth * columns <= _MOST_TERMS
    if not (fits and lanes and (run := _kernel(lanes))):
        return None
    threads = _threads(rows, depth, columns)
    fields = [number for x in (a, b, out) for number in (x.data_ptr(), *x.stride())]
    fields += [0 if bias is None else bias.data_ptr(), rows, depth, columns, threads]
    product: Any = (ctypes.c_long * len(fields))(*fields)
    product.tensors = bias, a, b, out  # keeps their memory
    return functools.partial(run, product)


def _sparse_rows(lanes: int) -> int:
    """Intel's first cache cannot feed AVX-512 a vector for each term, so three rows share one."""
    is_amd = torch.cpu.get_capabilities().get("sse4a")  # no other maker's processors have it
    return 3 if lanes == 16 and not is_amd else 1


def _threads(rows: int, depth: int, columns: int) -> int:
    """They share the rows, as the kernels before and after do. Each one copies all of b."""
    if rows < 16:  # too few, so they share the columns
        rows, columns = columns, rows
    worth = max(rows * max(depth, columns) // 2**15, rows * depth * columns // 2**21)
    return max(1, min(worth, rows // 16, torch.get_num_threads()))
