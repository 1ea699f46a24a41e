"""Rollout storage and replay buffers. They hold NumPy arrays and hand out Batches."""

from rlweave.data.mix import NamedMix, WeightedMix
from rlweave.data.prioritized import PrioritizedReplayBuffer
from rlweave.data.replay import ReplayBuffer
from rlweave.data.rollout import EpisodeStorage, RolloutStorage

__all__ = [
    "EpisodeStorage",
    "NamedMix",
    "PrioritizedReplayBuffer",
    "ReplayBuffer",
    "RolloutStorage",
    "WeightedMix",
]
