"""Choosing, setting and recording an environment's design (Luck et al., CoRL 2019)."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from gymnasium.spaces import Box

from rlweave.envs import EnvManager
from rlweave.envs.design import checked_design, observed_design
from rlweave.framework import ConfigError, Middleware, OnlineRLContext, middleware, transient
from rlweave.framework.checkpoints import checkpoint_path, folder_taken, superseded_path
from rlweave.framework.files import replacing
from rlweave.framework.options import Count, Natural, check
from rlweave.middleware.collect import require_manager
from rlweave.policies.algorithms.design_search import SwarmOptions, design_values, particle_swarm
from rlweave.policies.core.loading import read_snapshot

DESIGNS = "designs.jsonl"


@dataclass(slots=True)
class DesignContext(OnlineRLContext):
    """For learning in environments whose design changes."""

    design: list[float] | None = None  # the one that the environments have now
    design_kind: str | None = None  # how it was chosen
    designs: list[dict[str, Any]] = field(default_factory=list)  # a record of each finished one
    proposal: tuple[str, Any] | None = transient()  # the kind and the numbers of the next one

    saved_with_policy: ClassVar[tuple[str, ...]] = ("design",)
    usual_writers: ClassVar[Mapping[str, str]] = {
        **OnlineRLContext.usual_writers,
        "proposal": "design_lister, design_sampler or design_optimizer",
    }


def design_lister(space: Box, designs: Sequence[Sequence[float]]) -> Middleware:
    """Propose these designs in order, one for each that has been recorded, and then again."""
    if not len(designs):
        raise ConfigError("design_lister needs at least one design")
    checked = [checked_design(design, space) for design in designs]

    @middleware(reads="designs", writes="proposal", detail=f"{len(checked)} fixed")
    def design_lister(ctx: DesignContext) -> None:
        ctx.proposal = "fixed", checked[len(ctx.designs) % len(checked)].tolist()

    return design_lister


def design_sampler(space: Box, *, seed: int = 0) -> Middleware:
    """Propose a uniformly random design, from a generator with this `seed`."""
    rng = np.random.default_rng([check("seed", seed, Natural), 20])

    @middleware(writes="proposal", uses={"design_rng": rng})
    def design_sampler(ctx: DesignContext) -> None:
        ctx.proposal = "random", rng.uniform(space.low, space.high).tolist()

    return design_sampler


def design_optimizer(
    space: Box, policy: Any, first_states: Any, *, states: int = 32, seed: int = 0, **swarm: Any
) -> Middleware:
    """Propose the design that the policy's first critic values most. Nothing is simulated.

    Args:
        policy: A SAC or TD3 policy that learns in environments wrapped by `WithDesign`.
        first_states: A buffer of episodes' first observations, as `first_state_pusher` fills.
        states: How many of them each design's value is averaged over.
        swarm: The fields of `SwarmOptions`.
        seed: Seeds the search.
    """
    if not hasattr(policy, "q_values") or not hasattr(policy, "target_critic"):
        raise ConfigError(f"design_optimizer needs SAC or TD3, not a {type(policy).__name__}")
    states, options = check("states", states, Count), SwarmOptions().merged(swarm)
    rng = np.random.default_rng([check("seed", seed, Natural), 21])

    @middleware(
        writes=("proposal", "metrics"),
        uses={"judge": policy, "first_states": first_states, "swarm_rng": rng},
        detail=f"particles={options.particles}, rounds={options.rounds}",
    )
    def design_optimizer(ctx: DesignContext) -> None:
        obs = first_states.sample(states).obs

        def score(designs: np.ndarray) -> np.ndarray:
            return design_values(policy, obs, observed_design(designs, space))

        design, value = particle_swarm(score, space.low, space.high, rng, options)
        ctx.proposal = "optimized", design.tolist()
        ctx.metrics.add("design/predicted_value", value)

    return design_optimizer


def design_setter(*envs: EnvManager) -> Middleware:
    """Give the proposed design to every environment of each manager. New episodes begin."""
    for env in envs:
        require_manager(env)

    @middleware(
        reads="proposal",
        writes=("design", "design_kind"),
        uses={f"env_{k}" if k else "env": env for k, env in enumerate(envs)},
    )
    def design_setter(ctx: DesignContext) -> None:
        if ctx.proposal is not None:
            ctx.design_kind, ctx.design = ctx.proposal[0], [*map(float, ctx.proposal[1])]
            for env in envs:
                env.configure("set_design", ctx.design)

    return design_setter


def design_recorder(folder: str | os.PathLike[str], *, overwrite: bool = False) -> Middleware:
    """Add the design and its evaluation's return to `ctx.designs` and to `designs.jsonl`.

    Args:
        overwrite: Replace another run's file, and do not refuse the folder.
    """
    file = _DesignFile(Path(folder), overwrite)

    @middleware(
        reads=("eval_value", "design", "design_kind"),
        writes=("designs", "metrics"),
        uses={"design_recorder": file},
        during=file.during,
    )
    def design_recorder(ctx: DesignContext) -> None:
        if ctx.eval_value is None:
            return
        record = {"number": len(ctx.designs) + 1, "kind": ctx.design_kind, "design": ctx.design}
        ctx.designs.append({**record, "return": ctx.eval_value, "env_step": ctx.env_step})
        ctx.metrics.add(f"design/{ctx.design_kind}_return", ctx.eval_value)
        file.write(ctx)

    return design_recorder


class _DesignFile:
    """It is written whole from the context, so a resumed run drops what came after its save."""

    def __init__(self, folder: Path, overwrite: bool) -> None:
        self._path, self._overwrite = folder / DESIGNS, overwrite
        self._is_continued = False  # whether a file that is already there may be this run's

    @contextmanager
    def during(self, ctx: DesignContext) -> Iterator[None]:
        self._require_room(ctx)
        # Not at once: the logger and the checkpointer have yet to accept the folder.
        ctx.defer(lambda task: self.write(ctx))
        yield

    def _read(self) -> bytes:
        return self._path.read_bytes() if self._path.is_file() else b""

    def _require_room(self, ctx: DesignContext) -> None:
        found = self._read()
        # Beside the checkpoint that was resumed, even a file that has been changed is this run's.
        is_home = checkpoint_path(self._path.parent, ctx.iteration).is_file()
        is_ours = is_home or found.startswith(_lines(ctx.designs)[: len(found)])
        if found and not (self._is_continued and is_ours) and not self._overwrite:
            raise folder_taken(self._path.parent)

    def write(self, ctx: DesignContext) -> None:
        self._require_room(ctx)
        designs, found = ctx.designs, self._read()
        if not self._overwrite and not _lines(designs).startswith(found):
            self._path.replace(superseded_path(self._path))
        if designs or found:
            with replacing(self._path) as file:
                file.write(_lines(designs))
        self._is_continued, self._overwrite = True, False

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._is_continued = True


def _lines(designs: list[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(record) + "\n" for record in designs).encode()


def load_design(path: str | os.PathLike[str], *, best: bool = False) -> list[float] | None:
    """The design that belongs to `load_policy(path, best=best)`; `None` if the run had none."""
    return design_of(read_snapshot(path, best=best))


def design_of(snapshot: dict[str, Any]) -> list[float] | None:
    return snapshot.get("context", {}).get("design")
