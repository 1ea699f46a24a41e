"""Matrix products between fixed tensors, for compiled policies on x86 processors.

At the sizes of a policy's layers, torch's call takes a good part of a product's time. And after a
ReLU about half of the terms are zero, which the code in `kernels` skips.
"""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlweave.policies.accel.cxx import build
from rlweave.policies.accel.joining import address
from rlweave.policies.accel.processor import is_amd

_KERNELS = Path(__file__).with_name("kernels")
_LANES = {"AVX2": 8, "AVX512": 16}
_MOST_TERMS = 2**26  # past this, torch's blocking for the larger caches wins


@functools.cache
def kernel(lanes: int, form: str, sparse_rows: int) -> Any:
    flags = f"-I{_KERNELS}", f"-DLANES={lanes}", f"-DSPARSE_ROWS={sparse_rows}"
    return build(f"#include <{form}.cpp>", "-fopenmp", *flags)


def bound_product(
    bias: Tensor | None, a: Tensor, b: Tensor, out: Tensor
) -> functools.partial[Any] | None:
    """A call that sets `out` to a·b + bias, or `None` if torch should do this product."""
    (rows, depth), columns = a.shape, b.shape[1]
    lanes = _LANES.get(torch.backends.cpu.get_cpu_capability())
    form = _format(out.dtype)
    fits = (form == "float32" or bias is None) and out.is_contiguous()
    fits &= bias is None or (bias.shape == (columns,) and bias.is_contiguous())
    fits &= 0 < rows * depth * columns <= _MOST_TERMS
    if not (fits and lanes and form and (run := kernel(lanes, form, _sparse_rows(lanes)))):
        return None
    threads = _threads(rows, depth, columns)
    fields = [number for x in (a, b, out) for number in (x.data_ptr(), *x.stride())]
    fields += [0 if bias is None else bias.data_ptr(), rows, depth, columns, threads]
    product: Any = (ctypes.c_long * len(fields))(*fields)
    product.tensors = bias, a, b, out  # keeps their memory
    return functools.partial(run, product)


@functools.cache
def empty_product() -> Callable[[], Any]:
    """A call for which each of torch's threads does only the kernel's `keep_multipliers_awake`."""
    run = kernel(16, "float32", _sparse_rows(16))
    fields = [0] * 13 + [2**16]  # no operands and no sides, and as many threads as there are
    return functools.partial(run, (ctypes.c_long * len(fields))(*fields)) if run else lambda: None


def _format(dtype: torch.dtype) -> str | None:
    """The kernel's way to multiply such numbers on this processor. torch's AMX is quicker."""
    has, vectors = torch.cpu.get_capabilities(), torch.backends.cpu.get_cpu_capability()
    if dtype != torch.bfloat16 or has.get("amx_bf16"):
        return "float32" if dtype == torch.float32 else None
    if vectors != "AVX512":
        return "rounded"
    if has.get("avx512_bf16"):
        return "paired"
    return "scaled" if has.get("avx512_vnni") else "widened"


def _sparse_rows(lanes: int) -> int:
    """Intel's first cache cannot feed AVX-512 a vector for each term, so three rows share one."""
    return 3 if lanes == 16 and not is_amd() else 1


def _threads(rows: int, depth: int, columns: int) -> int:
    """They share the rows, as the kernels before and after do. Each one copies all of b."""
    if rows < 16:  # too few, so they share the columns
        rows, columns = columns, rows
    worth = max(rows * max(depth, columns) // 2**15, rows * depth * columns // 2**21)
    return max(1, min(worth, rows // 16, torch.get_num_threads()))


def as_statement(product: functools.partial[Any]) -> str:
    """The same call in C++, for as long as `product` is kept."""
    function, fields = map(address, (product.func, *product.args))
    return f"((void (*)(void *)) {function})((void *) {fields});"
