"""Gives each process episodes and random numbers of its own, though all were built alike."""

from collections.abc import Iterable, Iterator
from random import Random
from typing import Any

import numpy as np
import torch

from rlweave.envs import EnvManager
from rlweave.policies import Learner

_GENERATORS = (np.random.Generator, np.random.RandomState, torch.Generator, Random)


def part_streams(objects: Iterable[Any], rank: int) -> None:
    """The first process keeps those that it would have alone."""
    if not rank:
        return
    objects = list({id(used): used for used in objects}.values())
    for used in objects:
        if isinstance(used, EnvManager):
            used.forget()
            used.seed = _mixed(used.seed, rank)
        elif isinstance(used, Learner):
            layers = torch.Generator().set_state(used.progress.layer_rng)
            _reseed(layers, rank)
            used.progress.layer_rng = layers.get_state()
    for rng in {id(rng): rng for used in objects for rng in _generators(used)}.values():
        _reseed(rng, rank)


def _generators(used: Any) -> Iterator[Any]:
    """The object itself, and its attributes."""
    parts = [used, *getattr(used, "__dict__", {}).values()]
    if isinstance(used, Learner):
        parts += [*vars(used.progress).values(), *used._structure.held.values()]
    return (part for part in parts if isinstance(part, _GENERATORS))


def _reseed(rng: Any, rank: int) -> None:
    if isinstance(rng, np.random.Generator):
        bits = rng.bit_generator
        bits.state = type(bits)(_mixed(int(rng.integers(2**62)), rank)).state
    elif isinstance(rng, torch.Generator):
        rng.manual_seed(
            _mixed(int(torch.randint(2**62, (), generator=rng, device=rng.device)), rank)
        )
    else:
        rng.seed(_mixed(int(rng.random() * 2**53), rank))


def _mixed(seed: int, rank: int) -> int:
    """Unrelated to the seeds of neighbouring runs and processes."""
    return int(np.random.SeedSequence([seed, rank, 23]).generate_state(1)[0]) >> 1
