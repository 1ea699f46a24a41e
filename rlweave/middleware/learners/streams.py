"""Gives each process episodes and random numbers of its own, though all were built alike."""

from collections.abc import Iterable, Iterator
from random import Random
from typing import Any

import numpy as np
import torch

from rlweave.envs import EnvManager
from rlweave.framework.process import learner_seed
from rlweave.policies import Learner, Team

_GENERATORS = (np.random.Generator, np.random.RandomState, torch.Generator, Random)


def part_streams(objects: Iterable[Any], rank: int) -> None:
    """The first process keeps those that it would have alone."""
    if not rank:
        return
    objects = [*objects]
    objects += [x for team in objects if isinstance(team, Team) for x in team.policies.values()]
    objects = list({id(used): used for used in objects}.values())
    for used in objects:
        if isinstance(used, EnvManager):
            used.forget()
            used.seed = learner_seed(used.seed, rank)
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
        bits.state = type(bits)(learner_seed(int(rng.integers(2**62)), rank)).state
    elif isinstance(rng, torch.Generator):
        rng.manual_seed(
            learner_seed(int(torch.randint(2**62, (), generator=rng, device=rng.device)), rank)
        )
    else:
        rng.seed(learner_seed(int(rng.random() * 2**53), rank))
