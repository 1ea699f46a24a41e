"""Starts a sweep: its checks, and the folder that it takes."""

import json
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, get_type_hints

from rlweave.framework import ConfigError
from rlweave.framework.checkpoints import locked
from rlweave.framework.options import check
from rlweave.framework.origins import BASE, SWEEP
from rlweave.framework.process import process_restored
from rlweave.recipes import RecipeConfig, save_config
from rlweave.recipes.catalog import recipe_name
from rlweave.recipes.config.files import GIVEN_FILES
from rlweave.runs import building, folders
from rlweave.runs.configuring import make_config
from rlweave.runs.folders import PathLike
from rlweave.runs.given import given_files, keep
from rlweave.runs.overwrite import ASIDE, is_saved, require_idle, run_files, set_aside
from rlweave.runs.sweeps.plan import Plan
from rlweave.runs.sweeps.results import ERROR, SCORES
from rlweave.runs.sweeps.space import Space, try_out
from rlweave.runs.sweeps.stages import Course
from rlweave.runs.sweeps.study import BEST, PLOT, RESULTS, SETTING


@process_restored()
def sweep(
    recipe: Any = None,
    *,
    search: Mapping[str, Any] | Sequence[str] = (),
    seeds: int = 5,
    settings: int | None = None,
    early_stopping: bool | None = None,
    run_dir: PathLike | None = None,
    overwrite: bool = False,
    cpus: int | None = None,
    cpus_per_run: float | None = None,
    gpus_per_run: float | None = None,
    parallel_settings: int | None = None,
    **fixed: Any,
) -> dict[str, Any]:
    """Train many seeds of each recipe on each environment, and search for settings.

    Args:
        recipe: As for `train`, or a list of such.
        search: What to vary. Each setting has a list of values or a range, as in
            `{"batch_size": [64, 128], "policy.learning_rate": "1e-4..1e-2:log"}`.
        seeds: Runs for each setting, with seeds that count up from the config's.
        settings: Settings to try; by default every combination of lists, or 20 if there is a range.
        early_stopping: Stop settings that are below the median after a quarter, or half, of their
            training. It needs Ray, and is on by default where a search chooses the settings.
        run_dir: Where to save the sweep; by default a new folder under runs/.
        overwrite: Delete the sweep that is already in that folder.
        cpus: How many of this machine's CPUs to use; by default all of them.
        cpus_per_run: By default `threads` plus `env_workers`.
        gpus_per_run: By default 1 on the device cuda. With a fraction, runs share a GPU.
        parallel_settings: Settings to train at once; by default enough to fill the CPUs. 1 is
            repeatable.
        fixed: What all runs share, as the settings of `train`. `env` may be a list.

    Returns:
        The sweep's `folder`, and its `studies`. Each of those has a `recipe`, an `env`, a `folder`,
        and what its `results.json` holds.
    """
    envs = [{"env": env} for env in _listed(fixed.pop("env"))] if "env" in fixed else [{}]
    configs = [
        folders.anchored(make_config(each, purpose="sweep", **env, **fixed))
        for each in _listed(recipe)
        for env in envs
    ]
    if not configs:
        raise ConfigError("a sweep needs at least one recipe and one environment")
    names = [folders.run_name(config).rpartition("-")[0] for config in configs]
    for name in (name for name in names if names.count(name) > 1):
        raise ConfigError(f"{name} would be trained twice; give each recipe and environment once")
    numbers = {"seeds": seeds, "settings": settings, "parallel_settings": parallel_settings}
    numbers |= {"cpus": cpus, "cpus_per_run": cpus_per_run, "gpus_per_run": gpus_per_run}  # type: ignore[dict-item]
    kinds = get_type_hints(Plan, include_extras=True)
    plan = Plan(
        studies=tuple(names) if len(names) > 1 else (".",),
        search=_words(search),
        early_stopping=early_stopping,
        **{k: check(f"--{k.replace('_', '-')}", x, kinds[k]) for k, x in numbers.items()},
    )
    course, chosen = Course(plan, configs), None if run_dir is None else Path(run_dir)
    _check_folder(chosen, overwrite)
    for config, space in zip(configs, course.spaces, strict=True):
        _try_out(config, space, is_alone=len(configs) == 1)
    files = given_files(configs[0])
    with course:
        stem = f"sweep-{names[0]}" if len(names) == 1 else "sweep"
        folder = chosen or folders.default_folder(configs[0], stem)
        with locked(folder, "sweep"):
            _check_folder(chosen, overwrite)  # another may have come and gone while Ray started
            with _replacing_sweep(folder):
                kept = keep(files, folder)  # once, for all the runs
                course.configs = [config.merged(kept) for config in configs]
                for name, config in zip(plan.studies, course.configs, strict=True):
                    save_config(config, folder / name / BASE)
                plan.save(folder)
                return course.run(folder)


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _words(search: Mapping[str, Any] | Sequence[str]) -> tuple[str, ...]:
    """As `--search` takes them, which is how a sweep's folder keeps them."""
    if not isinstance(search, Mapping):
        return tuple(_listed(search))
    words = []
    for key, values in search.items():
        if isinstance(values, Mapping):
            words += [f"{key}.{word}" for word in _words(values)]
        elif isinstance(values, str):
            words.append(f"{key}={values}")
        else:
            try:
                items = [json.dumps(x, default=lambda x: x.tolist()) for x in values]
            except (TypeError, AttributeError):
                raise ConfigError(
                    f'search takes a list of plain values or a range such as "1..9" for {key}, '
                    f"not {values!r}"
                ) from None
            words.append(f"{key}={','.join(items)}")
    return tuple(words)


def _try_out(config: RecipeConfig, space: Space, is_alone: bool) -> None:
    if not config.env:
        raise ConfigError("a sweep scores its runs in an environment; add --env ID")
    try:
        if "random_steps" not in space:
            building.require_time_to_learn(config)
        try_out(space, config)
    except ConfigError as error:
        if is_alone:
            raise
        raise ConfigError(f"{recipe_name(config)} on {config.env}: {error}") from error


def _check_folder(chosen: Path | None, overwrite: bool) -> None:
    folder = chosen or Path("runs")
    for path in (folder, *folder.parents):
        if path.is_file():
            raise ConfigError(f"{path} is a file; give --run-dir a folder")
    is_taken = any(folder.glob("[!.]*")) or (folder / ASIDE).exists()
    if chosen and not overwrite and is_taken:
        going_on = "go on with its sweep by `rlweave resume`, " * (folder / SWEEP).exists()
        raise ConfigError(
            f"{folder} is not empty; {going_on}choose another --run-dir, or add --overwrite to "
            "replace the sweep in it"
        )


def _studies_in(folder: Path) -> list[Path]:
    """Not another sweep's, which has a plan of its own."""
    inside = [file.parent for file in folder.glob(f"[!.]*/{BASE}")]
    return [folder, *(x for x in inside if (folder / SWEEP).exists() and not (x / SWEEP).exists())]


def _runs_in(folder: Path) -> list[Path]:
    found = (x for study in _studies_in(folder) for x in study.glob("setting-[0-9]*/seed-[0-9]*"))
    return [path for path in found if path.is_dir()]


def _sweep_files(folder: Path) -> list[Path]:
    own = (SWEEP, BASE, RESULTS, PLOT, BEST, f"setting-[0-9]*/{SETTING}", *GIVEN_FILES.values())
    paths = [path for study in _studies_in(folder) for name in own for path in study.glob(name)]
    for run in _runs_in(folder):
        paths += [*run_files(run), run / ERROR, run / SCORES, *run.glob(".*.lock")]
    return [path for path in paths if path.is_file()]


def _replacing_sweep(folder: Path) -> AbstractContextManager[None]:
    """Only a sweep's own files are ever deleted, and none while one of its runs is training."""
    for run in _runs_in(folder):
        with locked(run, "run"):
            require_idle(run)
    return set_aside(folder, _sweep_files, lambda sweep: any(map(is_saved, _runs_in(sweep))))
