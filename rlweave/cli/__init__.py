"""The `rlweave` command. A subcommand's module loads only when it runs, so `--help` is quick."""

import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from rlweave.framework.errors import (
    SIGNAL_CODES,
    ConfigError,
    EnvError,
    RlweaveError,
    RlweaveWarning,
    suggest,
)

# Each command's module, which has `main(arguments)`, and its line in the help.
_COMMANDS = {
    "train": ("train", "RECIPE --env ID   train with ppo, dqn, sac or another recipe"),
    "resume": ("resume", "DIR               go on with a run or a sweep, exactly where it was"),
    "eval": ("evaluate", "DIR               score a run's policy, or film it"),
    "diagnose": ("diagnose", "DIR               say why a run may not be learning"),
    "plot": ("plot", "DIR…              draw learning curves"),
    "compare": ("compare", "DIR…              score groups of runs against each other"),
    "export": ("export", "DIR               write a run's policy as ONNX"),
    "demos": ("demos", "DIR               record a run's policies playing, as a Minari dataset"),
    "sweep": ("sweep", "RECIPE… --env ID… train many seeds, and search for settings"),
    "describe": ("describe", "RECIPE | DIR      show a pipeline, with its reads and writes"),
    "new": ("new", "NAME --from sac   fork an algorithm into one file, which all commands take"),
    "script": ("script", "RECIPE            print a recipe as a script to edit"),
}
_HELP = "\n".join(
    [
        "usage: rlweave COMMAND …\n",
        *(f"  {name:9}{line}" for name, (_, line) in _COMMANDS.items()),
        "\nFor a command's options: rlweave train ppo --help, rlweave eval --help, and so on.",
    ]
)


class ParserExit(SystemExit):
    """The help has been shown, or a wrong flag has been reported."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line. Returns 0, 2 for bad input, 1 for a failure, or 130 after Ctrl-C."""
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help"):
        print(_HELP)
        return 0
    if command == "--version":
        print(import_module("importlib.metadata").version("rlweave"))
        return 0
    usual_format = warnings.formatwarning

    def format_warning(message: Any, category: Any, *rest: Any, **named: Any) -> str:
        if issubclass(category, RlweaveWarning):
            return f"rlweave: warning: {message}\n"
        return usual_format(message, category, *rest, **named)

    warnings.formatwarning = format_warning
    try:
        if command not in _COMMANDS:
            raise ConfigError(f"unknown command {command!r}; {suggest(command, _COMMANDS)}")
        import_module(f"rlweave.cli.{_COMMANDS[command][0]}").main(arguments)
    except RlweaveError as error:
        print(_report(error), file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        return 130
    except SystemExit as stop:
        if isinstance(stop, ParserExit) or stop.code in SIGNAL_CODES:
            raise
        # Some code of the user's has called sys.exit, and its code would read as one of ours.
        frames = traceback.extract_tb(stop.__traceback__)
        place = [frame for frame in frames if frame.name != "exit"][-1]  # W&B wraps sys.exit
        what = f"line {place.lineno} of {place.filename} called sys.exit({stop.code!r})"
        print(f"rlweave: error: {what} before the command had finished", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as in `rlweave train ppo --help | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    finally:
        warnings.formatwarning = usual_format
    return 0


def _report(error: RlweaveError) -> str:
    """A fault inside an environment comes after its traceback. Bad input never has one."""
    notes = getattr(error, "__notes__", [])
    tracebacks = [note for note in notes if "\n" in note]  # from a worker
    lines = [f"rlweave: error: {error}", *(note for note in notes if note not in tracebacks)]
    cause = traceback.format_exception(error.__cause__) if error.__cause__ else []
    return "".join([*cause, *tracebacks] * isinstance(error, EnvError)) + "\n".join(lines)
