"""What releases promise, as lines of text. `python -m tests.api` adds what is new to the list."""

import dataclasses
import inspect
from functools import cached_property
from importlib import import_module
from pathlib import Path

from gymnasium import registry

from rlweave.cli import _COMMANDS
from rlweave.cli.recipe_flags import RecipeFlags
from rlweave.framework import Options, Record
from rlweave.recipes import RECIPES
from rlweave.recipes.config.files import presets

LIST = Path(__file__).parent / "stored" / "api.txt"
PACKAGES = [
    "",
    ".framework",
    ".envs",
    ".envs.failures",
    ".envs.tensor",
    ".data",
    ".policies",
    ".middleware",
]
PACKAGES += [".policies.nn", ".recipes", ".runs", ".testing"]
# Members that the package's own modules share, and that are not promised.
INTERNAL = {
    "EnvManager.__init__", "forget", "blueprint", "snapshot", "usual_writers", "checksum",
    "MissingExtraError.of", "Phase.__init__", "Phase", "Step.__init__", "Summary.__init__",
    "sums", "Moments.merge", "ProbeResult.__init__",
    "PolicyReport.__init__", "knows_values", "planned_updates", "Finding.__init__",
    "Comparison.__init__", "Draft.__init__", "Export.__init__",
    "begin_stretch", "place", "filled", "restarted", "unread_fields", "PureSimulator.draw_noise",
    "pure_step",
}  # fmt: skip


def signature(function):
    """As `a, b=, /, *, c=, **`: a trailing = marks a default."""
    parameters = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...)
        for p in inspect.signature(function).parameters.values()
        if p.name not in ("self", "cls") and not p.name.startswith("_")
    ]
    return str(inspect.Signature(parameters)).replace("=Ellipsis", "=")


def members(name, kind):
    """Those that the class defines, or inherits from a class of ours that is not public."""
    public = {getattr(m, x) for m in modules() for x in m.__all__ if inspect.isclass(getattr(m, x))}
    ours = [base for base in kind.__mro__ if base.__module__.startswith("rlweave.")]
    inherited = {x for base in ours[1:] if base in public for x in dir(base)}
    for base in ours[1:]:
        if base in public:
            yield f"{name} is a {base.__name__}", ""
    for member in sorted({x for base in ours for x in vars(base)} - inherited):
        if member.startswith("_") or {member, f"{kind.__name__}.{member}"} & INTERNAL:
            continue
        value = inspect.getattr_static(kind, member)
        if inspect.isfunction(value) or isinstance(value, classmethod):
            yield f"{name}.{member}", signature(getattr(kind, member))
        elif isinstance(value, property | cached_property):
            yield f"{name}.{member}", ""


def modules():
    return [import_module(f"rlweave{package}") for package in PACKAGES]


def flags(kind, prefix=""):
    for field in dataclasses.fields(kind):
        if inspect.isclass(field.type) and issubclass(field.type, Options):
            yield from flags(field.type, f"{prefix}{field.name}.")
        elif "Positional" not in str(field.type):
            yield f"--{prefix}{field.name}=".replace("_", "-")


def surface():
    """Each public name, with its parameters or flags."""
    found = {}
    for module in modules():
        for export in module.__all__:
            name, value = f"{module.__name__}.{export}", getattr(module, export)
            is_ours = getattr(value, "__module__", "").startswith("rlweave.")
            found[name] = ""
            if module.__name__ == "rlweave" or not is_ours:  # the first only repeats the others
                continue
            if inspect.isclass(value):
                is_built = (
                    not issubclass(value, Exception | Record)
                    and f"{export}.__init__" not in INTERNAL
                )
                found[name] = signature(value) if is_built else ""
                found |= {} if export in INTERNAL else dict(members(name, value))
            elif inspect.isfunction(value):
                found[name] = signature(value)
    for command, (module, *_) in _COMMANDS.items():
        home = import_module(f"rlweave.cli.{module}")
        kind = RecipeFlags if command == "describe" else getattr(home, f"{command.title()}Flags")
        found[f"rlweave {command}"] = f"(*, {', '.join(flags(kind))})"
    for name, recipe in RECIPES.items():
        found[f"rlweave train {name}"] = f"(*, {', '.join(flags(recipe.config))})"
        found |= {f"rlweave train {name} --preset {preset}": "" for preset in presets(name)}
    return found | {f"--env {name}": "" for name in registry if name.startswith("rlweave/")}


def promised():
    parts = (line.partition("(") for line in LIST.read_text(encoding="utf-8").splitlines())
    return {name: bracket + rest for name, bracket, rest in parts}


def calls(text):
    """The ways in which a caller may pass arguments, and the arguments that it must pass."""
    words = [word for word in text.strip("()").split(", ") if word]
    ways, needed, place, by_position = set(), set(), 0, True
    for k, word in enumerate(words):
        name = word.removesuffix("=")
        if word.startswith("*"):
            ways |= {word[:2] if word.startswith("**") else "*…"} if word != "*" else set()
            by_position = False
        elif word != "/":
            ways |= {f"{name} in place {place}"} if by_position else set()
            ways |= set() if "/" in words[k:] else {name}
            needed |= set() if word.endswith("=") else {name}
            place += 1
    return ways, needed


def breaks(before, now):
    """What a program written for `before` could trip over."""
    bases = [name.split(" is a ") for name in now if " is a " in name]
    now = now | {  # a member may have moved to a public base
        f"{kind}.{member}": now[name]
        for kind, base in bases
        for name in now
        for owner, _, member in [name.rpartition(".")]
        if owner.endswith(f".{base}") and f"{kind}.{member}" not in now
    }
    found = [f"{name} is gone" for name in before if name not in now]
    for name in (name for name in before if name in now and before[name]):
        (ways, needed), (new_ways, now_needed) = calls(before[name]), calls(now[name])
        found += [f"{name} no longer takes {way}" for way in sorted(ways - new_ways)]
        found += [f"{name} now needs {argument}" for argument in sorted(now_needed - needed)]
    return found


if __name__ == "__main__":
    now = surface()
    if broken := breaks(promised(), now):
        raise SystemExit("\n".join(broken))
    LIST.write_text("".join(f"{name}{now[name]}\n" for name in now), encoding="utf-8")
