import gc
import os
import sys

import pytest
import torch
from hypothesis import settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime would report to its makers

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each new process would compile the library

# torch and its compiler keep millions of objects, which each full collection would walk.
gc.set_threshold(50_000)

# Tiny networks gain nothing from threads, and the tests run in several processes.
torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture
def jax(monkeypatch):
    """The fake of MuJoCo Playground comes with one of JAX."""
    from tests.tensor.packages import JAX

    monkeypatch.setitem(sys.modules, "jax", JAX)
