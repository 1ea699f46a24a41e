"""Rollout storage, replay buffers and datasets. They hold NumPy arrays and hand out Batches."""

from rlweave.data.danger import DangerBuffer
from rlweave.data.datasets import load_demonstrations, save_demonstrations
from rlweave.data.demonstrations import Demonstrations
from rlweave.data.mix import NamedMix, WeightedMix
from rlweave.data.pairs import SnippetPairs
from rlweave.data.prioritized import PrioritizedReplayBuffer
from rlweave.data.replay import ReplayBuffer
from rlweave.data.rollout import RolloutStorage

__all__ = [
    "DangerBuffer",
    "Demonstrations",
    "NamedMix",
    "PrioritizedReplayBuffer",
    "ReplayBuffer",
    "RolloutStorage",
    "SnippetPairs",
    "WeightedMix",
    "load_demonstrations",
    "save_demonstrations",
]
