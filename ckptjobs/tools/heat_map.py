"""`diff --plot`: the relative change of each layer's modules, as a picture."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from ckptjobs import storage
from ckptjobs.core.errors import Refusal, natural
from ckptjobs.tools.summary import Change, grouped, relative

_OUTSIDE = "other"


def require_drawable(path: Path) -> None:
    """Before any weight is read."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise Refusal(path, "this is no picture's name", "End it in .png, .svg or .pdf.")
    if not storage.is_dir(path.parent):
        raise Refusal(path.parent, "there is no such folder", "Make it, or put the picture elsewhere.")
    if find_spec("matplotlib") is None:
        raise Refusal("--plot", "it needs matplotlib", "Run `pip install 'ckptjobs[plot]'`.")


def draw(changes: Sequence[Change], path: Path, title: str) -> None:
    """A row for each kind of module and a column for each layer. Grey did not move, and white does not exist."""
    from matplotlib import colormaps
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    layers = grouped(changes, lambda change: change.layer)
    if outside := [change for change in changes if change.layer is None]:
        layers[_OUTSIDE] = outside
    modules = sorted(
        grouped(changes, lambda change: change.module).items(),
        key=lambda item: (not item[1][0].layer, natural(item[0])),
    )
    rows = {name: row for row, (name, _) in enumerate(modules)}
    cells = np.full((len(rows), len(layers)), np.nan)
    for column, members in enumerate(layers.values()):
        for module, group in grouped(members, lambda change: change.module).items():
            cells[rows[module], column] = relative(group)

    moved = cells[np.isfinite(cells) & (cells > 0)]
    least, most = (moved.min(), moved.max()) if moved.size else (1.0, 1.0)
    colors = colormaps["viridis"].with_extremes(under="lightgrey", over="red", bad="white")
    figure = Figure(figsize=(min(6 + 0.2 * len(layers), 40), min(2 + 0.28 * len(rows), 40)), layout="constrained")
    axes = figure.subplots()
    shown = np.clip(cells, least / 10, most * 10)
    picture = axes.imshow(shown, colors, LogNorm(least * 0.99, most * 1.01), aspect="auto", interpolation="nearest")
    stacks = {name.rpartition(".")[0] for name in layers} - {""}
    labels = [name.rpartition(".")[2] if len(stacks) == 1 else name for name in layers]
    axes.set_xticks(range(len(layers)), labels, rotation=90, fontsize=8)
    axes.set_yticks(range(len(rows)), list(rows), fontsize=8)
    axes.set_xlabel("layer")
    axes.set_title(title, fontsize=10, parse_math=False)
    figure.colorbar(picture, label="|B - A| / |A|")
    if (cells == 0).any():
        figure.legend(handles=[Patch(color="lightgrey", label="did not move")], loc="outside lower right")
    figure.savefig(path, dpi=120)
