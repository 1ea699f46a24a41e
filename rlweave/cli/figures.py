"""What all the figures share: their fonts, and a colour for each group."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from rlweave.framework.files import replacing

_STYLE: Any = {
    # Names and settings are users' text, in which $ and _ mean nothing.
    **{"text.parse_math": False, "text.usetex": False, "axes.formatter.use_mathtext": False},
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
}


def save_figure(draw: Callable[[], Any], path: Path, style: Any = None) -> None:
    import matplotlib

    with matplotlib.rc_context(_STYLE | (style or {})), replacing(path) as file:
        draw().savefig(file, format=path.suffix[1:].lower(), dpi=150)


def line_styles(names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """By the order of the alphabet, so that a group looks the same in every figure."""
    styles: dict[str, Any] = dict.fromkeys(names)
    for k, name in enumerate(sorted(styles)):
        styles[name] = {"color": f"C{k % 10}", "linestyle": ("-", "--", "-.")[k // 10 % 3]}
    return styles
