"""Draws panels of curves into an image file."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from engine.errors import LaunchError

_FORMATS = (".png", ".svg", ".pdf")
_PANEL_INCHES = (4.8, 3.8)


class Curve(NamedTuple):
    name: str
    xs: Sequence[float]
    ys: Sequence[float]  # NaN leaves a point out
    notes: Sequence[str] = ()  # one beside each point


class Panel(NamedTuple):
    x_label: str
    y_label: str
    curves: Sequence[Curve]
    target: float | None = None  # drawn as a level line
    is_logarithmic: bool = False  # in height


def check_plot_path(path: str) -> None:
    """For before the work, which a wrong name would waste."""
    if Path(path).suffix.lower() not in _FORMATS:
        raise LaunchError(f"cannot draw {path}: its name must end in one of {', '.join(_FORMATS)}")


def draw(path: str, title: str, panels: Sequence[Panel]) -> None:
    from matplotlib.figure import Figure  # slow to import; without pyplot it needs no display

    figure = Figure(figsize=(_PANEL_INCHES[0] * len(panels), _PANEL_INCHES[1]), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for curve in panel.curves:
            axes.plot(curve.xs, curve.ys, "o-", label=curve.name, markersize=4, clip_on=False)
            for note, *point in zip(curve.notes, curve.xs, curve.ys, strict=False):
                axes.annotate(note, point, xytext=(4, 4), textcoords="offset points", fontsize="x-small")
        if panel.target is not None:
            axes.axhline(panel.target, color="grey", linestyle="--", label="target")
        heights = {"yscale": "log"} if panel.is_logarithmic else {"ylim": (0, None)}
        axes.set(xlabel=panel.x_label, ylabel=panel.y_label, xlim=(0, None), **heights)
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    try:
        figure.savefig(Path(path).expanduser(), dpi=130)
    except OSError as error:
        raise LaunchError(f"cannot write {path}: {error.strerror}") from None
