"""Migrates a learner's state from format 2. It goes by the keys: a `state_dict` has no version."""

from collections import defaultdict
from typing import Any

import numpy as np
from torch import Tensor

from rlweave.policies.core.extra_state import OUTLINE, flattened, unflattened
from rlweave.policies.core.meaning import as_entries

_PACKED = "saved_progress._extra_state"


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """In place. Each fact was a key, `meaning.NAME = VALUE`, and the progress one tensor."""
    facts: dict[str, dict[str, str]] = defaultdict(dict)
    for key in [key for key in state if "_players." in key]:  # a wrapper's, now `_acting`
        state[key.replace("_players.", "_acting.")] = state.pop(key)
    for key in list(state):
        prefix, _, fact = key.partition("meaning.")
        if " = " in fact:
            name, _, facts[prefix][name] = fact.partition(" = ")
            del state[key]
        elif key.endswith(_PACKED):
            path = key.removesuffix(_PACKED) + "progress"
            rest = unflattened(path, state)["state"] if f"{path}.{OUTLINE}" in state else {}
            progress = {"counts_batches": False} | rest | _unpacked(state.pop(key))
            shared = path.removesuffix("inner.progress") + "_acting.collect"  # a wrapper's copy
            for name in [path, *[shared] * (f"{shared}.{OUTLINE}" in state)]:
                state.update(flattened(name, {"kind": "Progress", "state": progress}))
    for prefix, own in facts.items():
        state.update(as_entries(own, prefix))
    return state


def _unpacked(packed: Tensor) -> dict[str, Any]:
    counts, wide, bits = np.split(packed.numpy(force=True), [5, 9])
    updates, refreshed_at, has_uint32, uinteger, rows = counts.tolist()
    words = [int.from_bytes(w.astype("<i8").tobytes(), "little") for w in np.split(wide, 2)]
    rng = {"bit_generator": "PCG64", "state": {"state": words[0], "inc": words[1]}}
    return {
        "updates": updates,
        "refreshed_at": refreshed_at,
        "rng": rng | {"has_uint32": has_uint32, "uinteger": uinteger},
        "state": bits.astype(np.int32).view(np.float32).reshape(rows, -1) if rows else None,
    }
