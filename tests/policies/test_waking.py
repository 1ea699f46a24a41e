import copy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from rlweave.policies.accel import waking


@pytest.mark.parametrize(
    ("change", "multiplies"),
    [
        ({}, True),
        ({"vectors": "AVX2"}, False),
        ({"has": {"sse4a": True}}, False),
        ({"has": {"amx_bf16": True}}, False),
        ({"threads": 1}, False),
        ({"terms": 2**22}, False),
        ({"device": "meta"}, False),
    ],
)
def test_only_large_updates_on_intels_threads_are_kept_awake(change, multiplies, monkeypatch):
    case = {
        "vectors": "AVX512",
        "has": {},
        "threads": 2,
        "terms": 2**24,
        "device": "cpu",
    } | change
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: case["vectors"])
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: case["has"])
    monkeypatch.setattr(torch, "get_num_threads", lambda: case["threads"])
    keep_awake = waking.KeepAwake(torch.device(case["device"]), case["terms"])
    with FlopCounterMode(display=False) as counter:
        keep_awake()
    assert (counter.get_total_flops() > 0) == multiplies


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="needs AVX-512")
def test_waking_in_c_calls_nothing_of_torchs_and_survives_a_copy(monkeypatch):
    monkeypatch.setattr(waking, "throttles", lambda: True)
    keep_awake = waking.KeepAwake(torch.device("cpu"), 2**24, in_c=True)
    with FlopCounterMode(display=False) as counter:
        keep_awake()
        copy.deepcopy(keep_awake)()
    assert counter.get_total_flops() == 0
    assert waking.empty_product.cache_info().currsize == 1
