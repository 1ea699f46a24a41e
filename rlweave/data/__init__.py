"""Rollout storage, replay buffers and datasets. They hold NumPy arrays and hand out Batches."""

from rlweave.data.arrays import dataset_from_arrays
from rlweave.data.danger import DangerBuffer
from rlweave.data.dataset_buffer import DatasetBuffer
from rlweave.data.dataset_writer import save_demonstrations
from rlweave.data.datasets import download_dataset, load_dataset, load_demonstrations
from rlweave.data.demonstrations import Demonstrations
from rlweave.data.mix import NamedMix, WeightedMix
from rlweave.data.pairs import SnippetPairs
from rlweave.data.prioritized import PrioritizedReplayBuffer
from rlweave.data.replay import ReplayBuffer
from rlweave.data.rollout import RolloutStorage

__all__ = [
    "DangerBuffer",
    "DatasetBuffer",
    "Demonstrations",
    "NamedMix",
    "PrioritizedReplayBuffer",
    "ReplayBuffer",
    "RolloutStorage",
    "SnippetPairs",
    "WeightedMix",
    "dataset_from_arrays",
    "download_dataset",
    "load_dataset",
    "load_demonstrations",
    "save_demonstrations",
]
