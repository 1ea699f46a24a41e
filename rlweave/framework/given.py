"""Objects that Python gives for settings, which a config file can hold only by name."""

import functools
import pkgutil
import sys
from contextlib import suppress
from typing import Any, Self

from rlweave.framework.errors import ConfigError


class Given(str):
    """A setting's text, which carries the object that it names.

    The text is `module:name` if another process could import the object, and `<name>` if not.
    """

    value: Any

    def __new__(cls, text: str, value: Any) -> Self:
        given = super().__new__(cls, text)
        given.value = value
        return given

    def __reduce__(self) -> tuple[Any, ...]:
        return Given, (str(self), self.value)

    def __deepcopy__(self, memo: Any) -> str:
        return str(self)  # so that a config's `to_dict` is plain data


def named(code: Any) -> Given:
    """A class or a function, as a setting."""
    module, name = getattr(code, "__module__", None), getattr(code, "__qualname__", "")
    with suppress(AttributeError, ValueError):
        is_module = module in sys.modules and module != "__main__"
        if is_module and pkgutil.resolve_name(f"{module}:{name}") is code:
            return Given(f"{module}:{name}", code)
    return Given(f"<{own_name(code)}>", code)


def own_name(code: Any) -> str:
    if isinstance(code, functools.partial):
        return own_name(code.func)
    return getattr(code, "__name__", type(code).__name__).strip("<>")


def is_only_a_name(text: Any) -> bool:
    return isinstance(text, str) and text.startswith("<") and text.endswith(">")


def holds_data(text: Any) -> bool:
    """Whether it names arrays or a policy, which a run keeps a copy of, and not code."""
    return is_only_a_name(text) and text.startswith(("<arrays ", "<policy "))


def is_name_of(text: str | None, code: Any) -> bool:
    return str(text).strip("<>").replace(":", ".").rpartition(".")[2] == own_name(code)


def given_value(setting: str, text: Any) -> Any:
    """The object that came with the text, or else the text."""
    if isinstance(text, Given):
        return text.value
    if is_only_a_name(text):
        raise ConfigError(
            f"the {setting} {text[1:-1]} was given in Python and cannot be imported, so it must be "
            f"given again, as in rlweave.open_run(path, {setting}=…); for the commands, define it "
            "at the top of a module, and import it from there"
        )
    return text
