"""What all the figures share: their fonts, and a colour for each group."""

import io
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import matplotlib
from matplotlib import figure, ticker

from rlweave.framework import ConfigError
from rlweave.framework.files import replacing
from rlweave.framework.options import Positive, check

ENDINGS = (".png", ".svg", ".pdf")
LogAxis = Literal["x", "y", "both"]
_MOST_INCHES = 100
_STYLE: Any = {
    # Names and settings are users' text, in which $ and _ mean nothing.
    **{"text.parse_math": False, "text.usetex": False, "axes.formatter.use_mathtext": False},
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
}


class Figure(figure.Figure):
    """It needs no pyplot, and a notebook shows it all the same."""

    style: Any = _STYLE
    curve_axes: Sequence[Any] = ()  # those that have time on their x-axis

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with matplotlib.rc_context(self.style):  # ticks get their text only now
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        self.savefig(picture := io.BytesIO(), format="png")
        return picture.getvalue()


class Looks(NamedTuple):
    """What a user may choose of any figure."""

    title: str | None = None
    size: Sequence[float] = ()
    log: LogAxis | None = None

    def checked(self) -> "Looks":
        size = check("size", self.size, tuple[Positive, ...])
        if size and (len(size) != 2 or max(size) > _MOST_INCHES):
            raise ConfigError(
                f"size is a width and a height in inches, up to {_MOST_INCHES}, such as 6 4"
            )
        return Looks(self.title, size, check("log", self.log, LogAxis | None))

    def apply(self, drawn: Figure) -> None:
        if self.title is not None:
            drawn.suptitle(self.title)
        if self.size:
            drawn.set_size_inches(self.size[0], self.size[1])
        for axes in drawn.curve_axes:
            for name in {"x": "x", "y": "y", "both": "xy"}.get(self.log or "", ""):
                _make_logarithmic(axes, name)


def _make_logarithmic(axes: Any, name: str) -> None:
    """A return may be 0 or below, and then the axis is linear near 0."""
    is_signed = name == "y" and axes.dataLim.ymin <= 0
    axes.set(**{f"{name}scale": "symlog" if is_signed else "log"})
    axes.autoscale(axis=name)
    axis = getattr(axes, f"{name}axis")
    low, high = axis.get_view_interval()
    plain = ticker.EngFormatter(sep="") if name == "x" else ticker.StrMethodFormatter("{x:g}")
    axis.set_major_formatter(plain)
    axis.set_minor_formatter(plain if 0 < high < 10 * low else ticker.NullFormatter())


def make_figure(
    draw: Callable[[], Figure], path: Path | None, style: Any = None, looks: Looks | None = None
) -> Figure:
    """Draw it, and write it to `path` if there is one."""
    with matplotlib.rc_context(style := _STYLE | (style or {})):
        drawn = draw()
        drawn.style = style
        (looks or Looks()).apply(drawn)
    if path is not None:
        with replacing(path) as file:
            drawn.savefig(file, format=path.suffix[1:].lower(), dpi=150)
    return drawn


def line_styles(names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """By the order of the alphabet, so that a group looks the same in every figure."""
    styles: dict[str, Any] = dict.fromkeys(names)
    for k, name in enumerate(sorted(styles)):
        styles[name] = {"color": f"C{k % 10}", "linestyle": ("-", "--", "-.")[k // 10 % 3]}
    return styles
