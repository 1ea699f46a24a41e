"""Reads command lines. Flags come from dataclasses, and those from functions."""

import dataclasses
import inspect
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

import docstring_parser
import tyro

from rlweave.cli import ParserExit
from rlweave.recipes.config import values

T = TypeVar("T")
# What a flag is, where Python takes more.
_FLAG_TYPES: dict[Any, Any] = {
    Any: str | None,
    str | os.PathLike[str] | None: Path | None,
    Sequence[float]: tuple[float, ...],
    Sequence[str] | None: tuple[str, ...] | None,
    Mapping[str, Any] | None: dict[str, Any],
}
RUN = tyro.conf.Positional[Path], dataclasses.MISSING, "The run's folder."
TRUST = bool, False, "Run whatever code the run names."


def flags_of(function: Any, *bases: type, **own: tuple[Any, Any, str | None]) -> Any:
    """A dataclass with a flag for each keyword of the function, whose docstring is the help.

    `own` adds flags or changes them. Each is a type, a default, and its help or `None`.
    """
    doc = docstring_parser.parse(inspect.getdoc(function) or "", docstring_parser.Style.GOOGLE)
    helps = {each.arg_name.lstrip("*"): each.description for each in doc.params}
    found = {
        name: (_FLAG_TYPES.get(each.annotation, each.annotation), each.default, None)
        for name, each in inspect.signature(function).parameters.items()
        if each.default is not each.empty and name != "recipe"
    }
    fields: list[Any] = []
    for name, (kind, default, text) in (found | own).items():
        field = dataclasses.field(default=default)
        field = dataclasses.field(default_factory=dict) if get_origin(kind) is dict else field
        text = " ".join((text or helps[name] or "").split())
        fields.append((name, Annotated[kind, tyro.conf.arg(help=text)], field))
    namespace = {"__doc__": doc.description}
    options: Any = {"bases": bases, "namespace": namespace, "frozen": True, "kw_only": True}
    return dataclasses.make_dataclass("Flags", fields, **options)


def keywords_for(function: Any, flags: Any) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    names = {each.name for each in parameters if each.default is not each.empty}
    return {name: value for name, value in vars(flags).items() if name in names}


def parse(kind: type[T], command: str, arguments: Sequence[str], **options: Any) -> T:
    """Fill a dataclass from the command line. Its docstrings are the help."""
    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(_keywords_rule)
    registry.primitive_rule(_number_rule)
    registry.primitive_rule(_numbers_rule)
    registry.primitive_rule(_rows_rule)
    registry.primitive_rule(_switch_rule)
    words = list(arguments)
    for flag in ("--env-kwargs", "--wrappers", "--curriculum", "--info-keys", "--scale"):
        words = _joined(words, flag)
    try:
        return tyro.cli(kind, prog=f"rlweave {command}", args=words, registry=registry, **options)
    except SystemExit as stop:
        raise ParserExit(stop.code) from None


def flag_of(word: str) -> str:
    return word.partition("=")[0].replace("_", "-")


def _joined(arguments: Sequence[str], flag: str) -> list[str]:
    """With all that a repeated flag is given after its first use. tyro keeps only the last."""
    before: list[str] = []
    own: list[str] = []
    after: list[str] = []
    is_own = False
    for word in arguments:
        if flag_of(word) == flag:
            own += [flag] * (not own) + word.split("=", 1)[1:]
        is_own = flag_of(word) == flag or (is_own and not word.startswith("-"))
        if flag_of(word) != flag:
            (own if is_own else after if own else before).append(word)
    return [*before, *own, *after]


def _number_rule(info: tyro.constructors.PrimitiveTypeInfo) -> Any:
    """Numbers as a config file takes them: 1e6 is a whole number, and none may be lower-case."""
    kinds = get_args(info.type) if get_origin(info.type) in (Union, UnionType) else (info.type,)
    if (kind := _bare(kinds[0])) not in (int, float):
        return None
    is_optional = NoneType in kinds

    def read(words: list[str]) -> Any:
        if is_optional and words[0].lower() == "none":
            return None
        return values.number(words[0], kind)

    return tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar=kind.__name__.upper() + "|None" * is_optional,
        instance_from_str=read,
        is_instance=lambda value: isinstance(value, int | float) or (is_optional and value is None),
        str_from_instance=lambda value: [str(value)],
    )


def _switch_rule(info: tyro.constructors.PrimitiveTypeInfo) -> Any:
    """For a switch whose default is decided later. The flag alone turns it on."""
    if info.type != bool | None:
        return None
    meanings = {"": True, "true": True, "false": False, "none": None}

    def read(words: list[str]) -> bool | None:
        if (word := " ".join(words).lower()) not in meanings:
            raise ValueError(f"it takes true, false or nothing, not {word!r}")
        return meanings[word]

    return tyro.constructors.PrimitiveConstructorSpec(
        nargs="*",
        metavar="[true|false]",
        instance_from_str=read,
        is_instance=lambda value: isinstance(value, bool | None),
        str_from_instance=lambda value: [str(value)],
    )


def _numbers_rule(info: tyro.constructors.PrimitiveTypeInfo) -> Any:
    """tyro's own rule for a tuple would not say what is wrong with a word."""
    if get_origin(info.type) is not tuple:
        return None
    if (kind := _bare(get_args(info.type)[0])) not in (int, float):
        return None
    return tyro.constructors.PrimitiveConstructorSpec(
        nargs="*",
        metavar=f"[{kind.__name__.upper()} ...]",
        instance_from_str=lambda words: tuple(values.number(word, kind) for word in words),
        is_instance=lambda value: isinstance(value, tuple),
        str_from_instance=lambda value: list(map(str, value)),
    )


def _bare(kind: Any) -> Any:
    return get_args(kind)[0] if get_origin(kind) is Annotated else kind


def _rows_rule(info: tyro.constructors.PrimitiveTypeInfo) -> Any:
    """A table of numbers, with a word for each row: 0,1 or, after a minus, [-1,0]."""
    if info.type != tuple[tuple[float, ...], ...]:
        return None
    return tyro.constructors.PrimitiveConstructorSpec(
        nargs="*",
        metavar="[X,Y,… ...]",
        instance_from_str=lambda words: tuple(map(values.row, words)),
        is_instance=lambda value: isinstance(value, tuple),
        str_from_instance=lambda value: [",".join(map(str, row)) for row in value],
    )


def _keywords_rule(info: tyro.constructors.PrimitiveTypeInfo) -> Any:
    if get_origin(info.type) is not dict:
        return None
    return tyro.constructors.PrimitiveConstructorSpec(
        nargs="*",
        metavar="[KEY=VALUE ...]",
        instance_from_str=values.keywords,
        is_instance=lambda value: isinstance(value, dict),
        str_from_instance=lambda value: [f"{key}={item!r}" for key, item in value.items()],
    )
