"""Joins calls to C functions into one, so that no Python runs between an update's kernels."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from rlweave.policies.accel.cxx import build

Step = Callable[[], Any]

_SOURCE = """
#include <exception>
#include <string>
extern "C" const char *run(void **at) {
  static std::string message;
  try {
    %s
    return nullptr;
  } catch (const std::exception &error) {
    return (message = error.what()).c_str();
  }
}
"""


class NativeStep(NamedTuple):
    """A step that only calls a C function on pointers. `step` keeps their memory."""

    step: Step
    function: int
    pointers: Sequence[int]


def address(pointer: Any) -> int:
    """Of a ctypes function or array."""
    return ctypes.cast(pointer, ctypes.c_void_p).value or 0


def joined(steps: Sequence[Any]) -> list[Step]:
    """The same work, with each run of `NativeStep`s as one step."""
    result: list[Step] = []
    for is_native, group in groupby(steps, lambda step: isinstance(step, NativeStep)):
        run = list(group)
        result += _as_one(run) if is_native else run
    return result


def _as_one(steps: list[NativeStep]) -> list[Step]:
    caller = len(steps) > 1 and _caller(tuple(len(step.pointers) for step in steps))
    if not caller:
        return [step.step for step in steps]
    addresses = [x for step in steps for x in (step.function, *step.pointers)]
    table: Any = (ctypes.c_void_p * len(addresses))(*addresses)
    table.steps = steps

    def call() -> None:
        if (message := caller(table)) is not None:
            raise RuntimeError(message.decode(errors="replace"))

    return [call]


@functools.cache
def _caller(counts: tuple[int, ...]) -> Any:
    """Calls functions with these numbers of arguments. Each is followed by its own in a table."""
    lines = []
    for count in counts:
        types = ", ".join(["void *"] * count)
        arguments = ", ".join(f"at[{k + 1}]" for k in range(count))
        lines.append(f"((void (*)({types})) at[0])({arguments}), at += {count + 1};")
    # It keeps the interpreter's lock, as Inductor's kernels do: they share an error flag.
    if caller := build(_SOURCE % "\n".join(lines), "-O1", loader=ctypes.PyDLL):
        caller.restype = ctypes.c_char_p
    return caller
