"""A sweep's stages, from its plan to its report, in local processes or on Ray."""

import os
import shlex
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self
from unittest.mock import patch

from rlweave.cluster.connection import Cluster
from rlweave.framework import RlweaveError
from rlweave.framework.checkpoints import locked
from rlweave.framework.errors import import_extra
from rlweave.framework.given import given_value, is_name_of
from rlweave.framework.origins import BASE
from rlweave.framework.process import process_restored
from rlweave.recipes import RecipeConfig, load_config
from rlweave.recipes.config.files import CODE, require_own_recipe
from rlweave.runs import folders, sources
from rlweave.runs.folders import Folder, PathLike
from rlweave.runs.sweeps.local import run_grids
from rlweave.runs.sweeps.plan import Plan
from rlweave.runs.sweeps.resources import cluster_for, local_slots, needs_of, placement, room_on
from rlweave.runs.sweeps.results import best_of
from rlweave.runs.sweeps.space import Choices, with_values
from rlweave.runs.sweeps.study import Study, say
from rlweave.runs.trust import require_trust


class SweepError(RlweaveError):
    """A sweep in which no setting finished."""


class Course:
    """Making one checks the plan, and entering it finds room for the runs."""

    def __init__(self, plan: Plan, configs: Sequence[RecipeConfig]) -> None:
        self._plan, self.configs, self._running = plan, configs, ExitStack()
        self.spaces = [plan.space(config) for config in configs]
        self._counts = [plan.count(space) for space in self.spaces]
        needs = [needs_of(each, plan.cpus_per_run, plan.gpus_per_run) for each in configs]
        self._needs = {kind: max(each[kind] for each in needs) for kind in needs[0]}
        first, space = configs[0], self.spaces[0]
        is_here = Cluster(first.ray_address).is_local
        self.uses_ray = not (is_here and plan.is_grid(space)) or plan.stops_early(space, first)
        self._device, self._variables = placement(first.device, self._needs["num_gpus"], is_here)

    def __enter__(self) -> Self:
        plan, needs = self._plan, self._needs
        with ExitStack() as running:
            running.enter_context(patch.dict(os.environ, self._variables))
            if self.uses_ray:
                address, total = self.configs[0].ray_address, max(self._counts) * plan.seeds
                cluster = cluster_for(address, plan.cpus, needs["num_cpus"], total)
                for module in ("ray.tune", "optuna"):
                    import_extra(module, "ray", "A sweep with a cluster, a search or early stops")
                self._room = room_on(running.enter_context(cluster), needs)
            else:
                most = plan.parallel_settings and plan.parallel_settings * plan.seeds
                self._slots = local_slots(plan.cpus, needs)[:most]
            if threading.current_thread() is threading.main_thread():  # only it gets signals
                usual = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
                running.callback(signal.signal, signal.SIGTERM, usual)
            self._running = running.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._running.close()

    def run(self, folder: Path) -> dict[str, Any]:
        """Train whatever the folder still lacks, and report."""
        plan, shown = self._plan, shlex.quote(str(folder))
        studies = [self._study(k, folder / name) for k, name in enumerate(plan.studies)]
        say(f"training {sum(self._counts)} × {plan.seeds} runs (settings × seeds) in {folder}")
        try:
            with self._running:  # the runs end first, as they are still writing their logs
                self._search(studies) if self.uses_ray else run_grids(studies, self._slots)
        except (KeyboardInterrupt, SystemExit):
            say(f"interrupted; to go on, run: rlweave resume {shown}")
            for study in studies:
                study.report()
            raise
        for study in studies:
            study.report()
        if len(studies) > 1:
            print(f"\nto compare them, run: rlweave compare {shown}")
        if failed := [study.title for study in studies if best_of(study.settings) is None]:
            raise SweepError(
                f"no setting finished for {', '.join(failed)}; fix the failures above, and run: "
                f"rlweave resume {shown}"
            )
        return {"folder": str(folder), "studies": [study.results() for study in studies]}

    def _study(self, k: int, folder: Path) -> Study:
        config = self.configs[k].merged({"ray_address": None, "device": self._device})
        seeds = range(config.seed, config.seed + self._plan.seeds)
        is_alone, texts = len(self.configs) == 1, sources.of_recipe(config)
        return Study(config, seeds, self._counts[k], folder, self.spaces[k], is_alone, texts)

    def _search(self, studies: Sequence[Study]) -> None:
        from rlweave.runs.sweeps.search import SettingSearcher, quiet_libraries, run_search

        at_once = self._plan.parallel_settings or self._room // self._plan.seeds + 1
        with quiet_libraries():
            for study in studies:
                hooks = study.begin, study.end, study.recall
                run_search(
                    SettingSearcher(study.space, study.count, study.config.seed, *hooks),
                    self._needs,
                    given=study.given(),
                    at_once=min(study.count, at_once),
                    early_stopping=self._plan.stops_early(study.space, study.config),
                )


@process_restored()
def resume_sweep(
    folder: PathLike, *, env: Any = None, edit: Any = None, trust_code: bool = False
) -> dict[str, Any]:
    """Go on with a sweep. It returns what `sweep` does.

    Args:
        folder: The sweep's folder.
        env: Its class or function of environments, or a list, if they cannot be imported.
        edit: Its `edit`, if that cannot be imported.
        trust_code: Run whatever code the sweep names.
    """
    plan = Plan.load(folder := Path(folder))
    files = [folder / name / BASE for name in plan.studies]
    for file in files if not trust_code else ():
        require_own_recipe(file, is_runs=True)
    configs = [load_config(file, trust_code=True) for file in files]
    envs = env if isinstance(env, list | tuple) else [env] * (env is not None)
    for k, config in enumerate(configs):
        own = next((x for x in envs if is_name_of(config.env, x) or len(configs) == 1), None)
        given = {name: x for name, x in (("env", own), ("edit", edit)) if x is not None}
        configs[k] = folders.with_given(config, given)
        for name in CODE:
            given_value(name, getattr(configs[k], name, None))  # it refuses one that is missing
    course = Course(plan, configs)
    for file, config, space in zip(files, configs, course.spaces, strict=True):
        # All that a run may be built from: a listed value, or a config that is there already.
        lists = {key: part.values for key, part in space.items() if isinstance(part, Choices)}
        varied = [with_values(config, {key: x}) for key, values in lists.items() for x in values]
        made = file.parent.glob(f"setting-*/seed-*/{folders.CONFIG}")
        stored = [Folder(path.parent, trust_code, folders.given_in(config)).config for path in made]
        for each in (config, *varied, *stored):
            require_trust(each, each, folder, is_trusted=trust_code, uses_ray=course.uses_ray)
    with locked(folder, "sweep"), course:
        return course.run(folder)
