"""Joins definitions from several modules into one file that imports only public names."""

import ast
import inspect
import symtable
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from importlib.util import resolve_name
from types import ModuleType
from typing import Any

from rlweave.framework import ConfigError
from rlweave.framework.user_code import is_installed
from rlweave.recipes.config.importing import bound_by

_WIDTH = 88  # ruff's default; an import that is wrapped stays so at any width


class Assembly:
    """Copies each class and function that `is_shown`, and whatever no package exports.

    `rewrite` may change a copy's source before the names that it needs are looked up.
    """

    def __init__(
        self, is_shown: Callable[[Any], bool], rewrite: Callable[[str], str] = str
    ) -> None:
        self._is_shown, self._rewrite = is_shown, rewrite
        self._values: dict[str, Any] = {}  # by each name that the file binds
        self._imports: set[tuple[str, str]] = set()  # a module, and a name from it or ""
        self._copies: dict[ModuleType, dict[int, str]] = {}  # by their first lines
        self._needs: dict[ModuleType, list[ModuleType]] = {}

    def use(self, value: Any) -> None:
        """Copy or import a class or function, under its own name."""
        module = sys.modules.get(getattr(value, "__module__", ""))
        name = getattr(value, "__name__", "")
        if module is None or vars(module).get(name) is not value:
            raise ConfigError(f"{value!r} cannot be copied; define it at the top of a module")
        self._bind(module, name)

    def copy(self, module: ModuleType, line: int, source: str) -> None:
        """Add code that stands at this line of the module, with all that it needs."""
        if line in self._copies.setdefault(module, {}):
            return
        self._copies[module][line] = ""  # so that a cycle ends
        self._copies[module][line] = source = self._rewrite(source)
        needs = self._needs.setdefault(module, [])
        for name in _global_names(symtable.symtable(source, module.__name__, "exec")):
            if name in vars(module) and not name.startswith("__"):
                needs.append(self._bind(module, name))

    def _bind(self, module: ModuleType, name: str) -> ModuleType:
        """Give the file what `name` means in the module. Returns the module that defines it."""
        value = vars(module)[name]
        if self._values.setdefault(name, value) is not value:
            raise ConfigError(f"{name} has two meanings in this recipe's modules; rename one")
        is_defined = inspect.isclass(value) or inspect.isfunction(value)
        is_shown = is_defined and value.__name__ == name and self._is_shown(value)
        if is_shown:
            module = sys.modules[value.__module__]
        text = inspect.getsource(module)
        node = next((x for x in ast.parse(text).body[::-1] if name in bound_by(x)), None)
        if isinstance(node, ast.Import | ast.ImportFrom):
            return self._follow(module, node, name)
        is_ours = _is_ours(module.__name__)
        exporter = _exporter(module.__name__, name, value) if is_ours else module.__name__
        if node is None or (exporter and not is_shown):
            self._imports.add((exporter or module.__name__, name))
        else:
            self.copy(module, node.lineno, _with_comments(text, node))
        return module

    def _follow(
        self, module: ModuleType, node: ast.Import | ast.ImportFrom, name: str
    ) -> ModuleType:
        alias = node.names[bound_by(node).index(name)]
        if isinstance(node, ast.Import):
            self._imports.add((ast.unparse(alias), ""))
            return module
        home = resolve_name("." * node.level + (node.module or ""), module.__package__)
        if _is_ours(home) and not alias.asname:
            if (exporter := _exporter(home, name, self._values[name])) is None:
                return self._bind(import_module(home), name)
            home = exporter
        self._imports.add((home, ast.unparse(alias)))
        return module

    def import_name(self, module: str, name: str) -> None:
        """For code that the caller writes itself."""
        self._imports.add((module, name))

    def definitions(self) -> list[str]:
        """Each module's in their own order, after those of the modules that they need."""
        seen: set[ModuleType] = set()

        def sources(module: ModuleType) -> Iterator[str]:
            if module in self._copies and module not in seen:
                seen.add(module)
                for other in self._needs[module]:
                    yield from sources(other)
                yield from (source for _, source in sorted(self._copies[module].items()))

        return [source for module in self._copies for source in sources(module)]

    def imports(self) -> str:
        """Sorted as ruff sorts them, in a project that has rlweave installed."""
        blocks: dict[int, list[str]] = {}
        for module, name in sorted(self._imports):
            if not name:
                blocks.setdefault(_section(module), []).append(f"import {module}")
        for module in sorted({module for module, name in self._imports if name}):
            names = sorted((x for home, x in self._imports if home == module and x), key=_by_kind)
            line = f"from {module} import {', '.join(names)}"
            line = line if len(line) <= _WIDTH else f"from {module} import {call('', names)}"
            blocks.setdefault(_section(module), []).append(line)
        return "\n\n".join("\n".join(lines) for _, lines in sorted(blocks.items()))


def _global_names(table: symtable.SymbolTable) -> Iterator[str]:
    for symbol in table.get_symbols():
        if symbol.is_referenced() and symbol.is_global() and not symbol.is_assigned():
            yield symbol.get_name()
    for child in table.get_children():
        yield from _global_names(child)


def _with_comments(text: str, node: ast.stmt) -> str:
    """A statement, with its decorators and the comment just above it."""
    lines = text.split("\n")
    first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ()))) - 1
    while first and lines[first - 1].startswith("#"):
        first -= 1
    return "\n".join(lines[first : node.end_lineno])


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "rlweave"


def _exporter(module: str, name: str, value: Any) -> str | None:
    """The outermost package that exports it. Users keep these files, and inner modules may move."""
    parts = module.split(".")
    for package in (import_module(".".join(parts[: k + 1])) for k in range(len(parts))):
        if name in getattr(package, "__all__", ()) and getattr(package, name) is value:
            return package.__name__
    return None


def _section(module: str) -> int:
    """The standard library, then packages, then the user's own modules."""
    package = module.partition(" ")[0].partition(".")[0]
    if package in sys.stdlib_module_names:
        return 0
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return 1 if package == "rlweave" or is_installed(file) else 2


def _by_kind(name: str) -> tuple[bool, bool, str, str]:
    """Constants, then classes, then functions."""
    return not (name.isupper() and len(name) > 1), not name[0].isupper(), name.lower(), name


def call(name: str, arguments: Sequence[str]) -> str:
    lines = "".join(f"{argument},\n" for argument in arguments)
    return f"{name}(\n{textwrap.indent(lines, '    ')})"


def docstring(text: str) -> str:
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    return f'"""{escaped}"""'
