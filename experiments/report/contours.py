"""Drawing optimizers' paths over a loss's contours, as a picture or an animation."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.animation import PillowWriter
from matplotlib.figure import Figure

from ..problems.builtin.surfaces import Surface, Trajectory
from . import figures, palette

_FRAMES = 50


@figures.style
def draw(surface: Surface, found: Sequence[Trajectory], file: Path) -> None:
    figure = Figure((11, 4.8 + 0.2 * (len(found) // 3)), layout="constrained")
    plane, history = figure.subplots(1, 2, width_ratios=(3, 2))
    left, right, bottom, top = surface.window
    x, y = np.meshgrid(np.linspace(left, right, 300), np.linspace(bottom, top, 300))
    height = surface.loss(x, y) - surface.loss(*surface.minima[0])
    levels = np.quantile(height, np.linspace(0.1, 1, 14) ** 2)
    plane.contour(x, y, height, levels, colors="#CCCCCC", linewidths=0.7)
    plane.plot(*np.transpose(surface.minima), "k*", markersize=12, zorder=9)
    plane.plot(*surface.start, "ko", zorder=9)
    plane.set(xlim=(left, right), ylim=(bottom, top))
    plane.set(xlabel=surface.axes[0], ylabel=surface.axes[1], title=surface.title)

    lines = []
    for rank, path in enumerate(found):
        style = palette.line_style(rank)
        points = np.clip(path.points, -1e6, 1e6)
        label = figures.short(path.label, 48) + ("" if path.excess[-1] < 1e6 else " (diverged)")
        (line,) = plane.plot(
            *points.T, label=label, linewidth=1.3, marker="o", markersize=4, markevery=[-1], **style
        )
        history.plot(np.minimum(path.excess, 1e12), linewidth=1.3, **style)
        lines.append((line, points))
    history.set(yscale="log", xlabel="step", ylabel="loss above the minimum")
    history.set_ylim(min(p.excess.min() for p in found) / 2, 10 * found[0].excess[0])
    figures.plain_log_ticks(history.yaxis)
    figure.legend(loc="outside lower center", ncols=3, handlelength=3)
    if file.suffix.lower() != ".gif":
        return figures.save(figure, file)

    steps = len(found[0].points) - 1
    cursor, writer = history.axvline(0, color="#555555", linewidth=0.8), PillowWriter(fps=10)
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    with writer.saving(figure, file, dpi=80):
        # Slow at first, where the most happens.
        for step in np.unique((np.linspace(0, 1, _FRAMES) ** 2 * steps).astype(int)):
            for line, points in lines:
                line.set_data(*points[: step + 1].T)
            cursor.set_xdata([step, step])
            writer.grab_frame()
