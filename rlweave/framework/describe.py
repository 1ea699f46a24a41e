"""Draws a pipeline as a tree."""

from collections.abc import Iterator, Sequence

from rlweave.framework.declare import Declaration, Middleware, declaration_of


def describe(title: str, steps: Sequence[Middleware]) -> str:
    return "\n".join([title, *_lines(steps, "")])


def label(step: Declaration) -> str:
    return f"{step.name}({step.detail})" if step.detail else step.name


def _lines(steps: Sequence[Middleware], indent: str) -> Iterator[str]:
    for place, step in enumerate(map(declaration_of, steps), 1):
        last = place == len(steps)
        inner = indent + ("   " if last else "│  ")
        yield f"{indent}{'└─' if last else '├─'} {label(step)}"
        for fact in _facts(step):
            yield f"{inner}{'│' if step.children else ' '}   {fact}"
        yield from _lines(step.children, inner)


def _facts(step: Declaration) -> Iterator[str]:
    if not step.declared:
        yield "undeclared"
    for verb, names in (
        ("reads", step.reads),
        ("writes", (*step.gives, *step.writes)),
        ("then reads", step.reads_after),
        ("uses", tuple(step.uses)),
    ):
        if names:
            yield f"{verb} {_brief(names)}"


def _brief(names: Sequence[str]) -> str:
    """List the names, but give a field with many declared leaves by its own name."""
    roots = [name.partition(".")[0] for name in names]
    shown = (root if roots.count(root) > 4 else n for root, n in zip(roots, names, strict=True))
    return ", ".join(dict.fromkeys(name.removesuffix(".*") for name in shown)).replace("|", " or ")
