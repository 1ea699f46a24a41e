"""Makes a config. Settings override a dataset's environment, then a file, then the preset."""

from collections.abc import Collection
from dataclasses import dataclass, fields
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal

from rlweave.data import download_dataset
from rlweave.framework import ConfigError
from rlweave.framework.origins import use_working_directory
from rlweave.policies import Policy
from rlweave.recipes import RECIPES, Recipe, RecipeConfig, load_config, preset_config
from rlweave.recipes.catalog import find_recipe, name_of_recipe
from rlweave.recipes.config.env import EnvOptions
from rlweave.recipes.config.files import Origin, lengthened, origin_of, require_own_recipe
from rlweave.runs.building import uses_ray
from rlweave.runs.dataset_env import settings_from_dataset
from rlweave.runs.folders import CONFIG, Folder, PathLike, config_path, home_of
from rlweave.runs.given import as_settings
from rlweave.runs.trust import require_trust

Purpose = Literal["train", "sweep", "describe"]
# Settings that act only if one of these others is on.
_NEEDS = {
    **dict.fromkeys(("ray_address", "worker_cpus", "worker_timeout"), ("workers", "remote_eval")),
    **dict.fromkeys(
        ("priority_alpha", "priority_beta", "priority_beta_env_steps"), ("prioritized",)
    ),
    "max_lag": ("workers",),
    "init_random": ("init_from",),
    "curriculum_episodes": ("curriculum",),
    **dict.fromkeys(("self_play_pool", "self_play_share"), ("self_play",)),
    **dict.fromkeys(
        ("sequences", "sequence_length", "burn_in"), ("policy.lstm_size", "policy.gru_size")
    ),
}


@dataclass(frozen=True)
class Draft:
    """A config before the caller's own settings, which `draft_config` gives."""

    config: RecipeConfig
    _stored: RecipeConfig | None  # what a file says, which may need trust
    _origin: Origin | None

    def settled(
        self, config: RecipeConfig, names: Collection[str], purpose: Purpose = "train"
    ) -> RecipeConfig:
        """Check a `config` that was made from this one by giving the settings of these `names`."""
        config = lengthened(self.config, config, names)
        if purpose != "sweep":  # whose search may turn the other setting on
            _require_effect(self.config, config)
        if self._stored is None or self._origin is None:
            use_working_directory()
            return config
        on_ray = purpose == "sweep" or (purpose == "train" and uses_ray(config))
        folder, is_trusted = self._origin
        require_trust(config, self._stored, folder, is_trusted=is_trusted, uses_ray=on_ray)
        return config


def draft_config(
    recipe: str | None,
    *,
    config: PathLike | None = None,
    preset: str | None = None,
    trust_code: bool = False,
    download: bool = False,
    needs_env: bool = True,
    **settings: Any,
) -> Draft:
    """The first half of `make_config`, for a caller that shows defaults, as `--help` does.

    Args:
        recipe: As for `train`, and so are `config`, `preset`, `trust_code` and `download`.
        needs_env: If not, and nothing names an environment, it is the recipe's example.
        settings: Only `env`, `dataset`, `teacher` and `wrappers` count, as they decide defaults.
    """
    is_runs = config is not None and Path(config).is_dir()
    file = None if config is None else config_path(Path(config)) if is_runs else Path(config)
    if download:
        if not isinstance(settings.get("dataset"), str):
            raise ConfigError("--download needs --dataset, with the id of the dataset to fetch")
        download_dataset(settings["dataset"])
    found = settings_from_dataset(recipe, file, settings, trust_code=trust_code)
    found |= _settings_from_teacher(settings, trust_code=trust_code)
    env = settings.get("env", found.get("env"))
    if file is None:
        if recipe is None:
            raise ConfigError('no recipe is given; name one, such as "ppo", or give a config file')
        example = None if needs_env or preset else find_recipe(recipe).example_env
        start = preset_config(recipe, example if env is None else env, preset=preset)
        return Draft(start.merged(found), None, None)
    if recipe is None and not trust_code:
        require_own_recipe(file, is_runs=is_runs)
    start = load_config(file, recipe=recipe, env=env, preset=preset, trust_code=True)
    folder, is_users = origin_of(file, is_runs=is_runs)
    stored = start.merged({"env": ""}) if env else start  # that one is the user's own
    return Draft(start.merged(found), stored, Origin(folder, is_users or trust_code))


def _settings_from_teacher(settings: dict[str, Any], *, trust_code: bool) -> dict[str, Any]:
    """Those that build the environment of the teacher's run, unless the user names another."""
    teacher = settings.get("teacher")
    if not isinstance(teacher, str) or not (home_of(Path(teacher)) / CONFIG).is_file():
        return {}
    stored = Folder(home := home_of(Path(teacher)), trust_code).config
    if settings.get("env", stored.env) != stored.env:
        return {}
    require_trust(
        stored.merged({"env": settings.get("env", stored.env)}), stored, home, is_trusted=trust_code
    )
    own = {"seed", "env_workers", "env_timeout", "env_restart", *settings}
    names = [x.name for x in fields(EnvOptions) if x.name not in own - {"env_kwargs"}]
    return {name: getattr(stored, name) for name in names}


def make_config(
    recipe: str | Recipe | RecipeConfig | None, *, purpose: Purpose = "train", **settings: Any
) -> RecipeConfig:
    """The config that `train` makes of this `recipe` and these `settings`, or another `purpose`."""
    source = settings.get("init_from")
    if isinstance(teacher := settings.get("teacher"), Folder) and "env" not in settings:
        settings |= {"env": teacher.given["env"]} if "env" in teacher.given else {}
    settings = as_settings(settings)
    if isinstance(recipe, RecipeConfig):
        return lengthened(recipe, recipe.merged(settings), settings)
    name = name_of_recipe(recipe) if isinstance(recipe, Recipe) else recipe
    draft = draft_config(name, needs_env=purpose != "describe", **settings)
    config = draft.config
    if isinstance(source, Policy) and type(source.options) is type(config.policy):
        config = config.merged({"policy": source.options})
    for own in ("config", "preset", "trust_code", "download"):
        settings.pop(own, None)
    return draft.settled(config.merged(settings), settings, purpose)


def _require_effect(start: RecipeConfig, config: RecipeConfig) -> None:
    if getattr(config, "sequences", None) and config.policy.has_memory:  # noqa: SIM102
        if getattr(config, "batch_size", None) != getattr(start, "batch_size", None):
            raise ConfigError("with a memory, --sequences sizes a batch; leave out --batch-size")
    paths = set(config._paths())
    if type(config) not in [recipe.config for recipe in RECIPES.values()]:
        paths.discard("policy.lstm_size")  # its `build` may give the policy a memory of its own
    for name, others in _NEEDS.items():
        if not paths.issuperset(others):  # then it is a setting of the user's, of the same name
            continue
        is_changed = getattr(config, name, None) not in (getattr(start, name, None), None)
        if is_changed and not any(attrgetter(other)(config) for other in others):
            needed = " or ".join(_flag(other) for other in others)
            raise ConfigError(
                f"{_flag(name)} does nothing without {needed}; add that, or leave it out"
            )


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
