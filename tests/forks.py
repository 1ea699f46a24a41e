"""Forks of the base algorithms, as `rlweave new` writes them and as a researcher edits them."""

import itertools
import sys
from importlib import invalidate_caches
from pathlib import Path

import pytest

from rlweave.recipes import preset_config, save_config
from tests.runs import tiny_config

# One line of each loss, and what it becomes.
EDITS = {
    "pg": ("(advantage * log_prob, share)", "(advantage.tanh() * log_prob, share)"),
    "ppo": ("(ratio * advantage).clamp(max=ceiling)", "(ratio**2 * advantage).clamp(max=ceiling)"),
    "dqn": ("td_loss(q, target,", "td_loss(q, 0.5 * target,"),
    "td3": ("-q.mean()", "-q.tanh().mean()"),
    "sac": ("(temperature * log_prob - q)", "(temperature * log_prob - 3 * q)"),
}
_numbers = itertools.count()  # a Ray worker that outlives a test keeps its modules


def only(default):
    """Every base algorithm as a parameter, with all but one marked slow."""
    return [pytest.param(x, marks=[] if x == default else pytest.mark.slow) for x in EDITS]


def edit(file, old, new):
    text = Path(file).read_text(encoding="utf-8")
    assert text.count(old) == 1, old
    Path(file).write_text(text.replace(old, new), encoding="utf-8")
    forget(Path.cwd())


def forget(folder):
    """Drop the modules from this folder, as a new process would not have them."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__") or ""
        if Path(file).is_relative_to(folder) or name == "theirs":  # a run's folder has no file
            del sys.modules[name]
    invalidate_caches()


@pytest.fixture
def fork(cli, tmp_path, monkeypatch):
    """Forks a recipe in the working directory, and gives the module's name."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # it could outlive a quick edit

    def make(base, *, is_edited=False, name=None):
        name = name or f"mine{next(_numbers)}"
        cli("new", name, "--from", base)
        invalidate_caches()
        if is_edited:
            edit(f"{name}.py", *EDITS[base])
        return name

    yield make
    forget(tmp_path)


def tiny_flags(name, base, **changes):
    """The fork with the settings of its base's tiny runs, by a config file."""
    values = tiny_config(base, **changes).to_dict()
    config = preset_config(f"{name}:recipe", values["env"], preset="none").merged(values)
    save_config(config, file := Path(f"{name}.toml"))
    return "--config", file
