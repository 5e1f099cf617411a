"""Plots latency against load, for one server or two."""

from collections.abc import Sequence
from pathlib import Path

from baton.bench.results import Results
from baton.proto.errors import SetupError

try:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.text import Annotation
    from matplotlib.transforms import Bbox
except ImportError as error:
    raise SetupError("--plot needs matplotlib: pip install matplotlib") from error

PANELS = {
    "ttft_ms": "Time to first token (ms)",
    "tpot_ms": "Time per output token (ms)",
    "gap_ms": "Gap between tokens (ms)",
}


@matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"})
def draw(path: Path, servers: Sequence[Results]) -> None:
    """Saves the plot. Its x axis is throughput, so that differently paced runs can be compared."""
    figure = Figure(figsize=(13, 4.6), dpi=130, layout="constrained")
    legend, notes = {}, []
    for axes, (metric, title) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
        for index, server in enumerate(servers):
            runs = [run for run in server.runs if getattr(run, metric)]
            runs.sort(key=lambda run: run.level.value)
            served = [run.requests_per_s for run in runs]
            for percentile, style in (("p50", "o-"), ("p99", "^--")):
                values = [getattr(getattr(run, metric), percentile) for run in runs]
                (line,) = axes.plot(served, values, style, color=f"C{index}")
                legend[index, percentile] = line, f"{server.label} ({server.load}), {percentile}"
            for run, point in zip(runs, zip(served, values, strict=True), strict=True):
                note = f"{run.level.value:g}" + (f" ({run.failed} failed)" if run.failed else "")
                place = {"xytext": (0, 6), "textcoords": "offset points", "ha": "center"}
                notes.append(axes.annotate(note, point, color=f"C{index}", fontsize=8, **place))
        axes.set(title=title, xlabel="Completed requests a second")
        axes.margins(0.1)
        axes.set(xlim=(0, None), ylim=(0, None))
        axes.grid(alpha=0.3)
    pacings = dict.fromkeys(run.level.pacing for server in servers for run in server.runs)
    figure.legend(
        *zip(*legend.values(), strict=True),
        title=f"Points are marked with their {' or '.join(pacings)}",
        loc="outside lower center",
        ncols=len(servers),
        frameon=False,
    )
    _separate(figure, notes)
    figure.savefig(path, dpi="figure")


def _separate(figure: Figure, notes: Sequence[Annotation]) -> None:
    """Shifts overlapping labels to the left, since a saturated server's points coincide."""
    for note in notes:
        note.set(in_layout=False, annotation_clip=False)
    figure.draw_without_rendering()
    taken: list[Bbox] = []
    for note in reversed(notes):
        while (box := note.get_window_extent().padded(3)).count_overlaps(taken):
            x, y = note.xyann
            note.xyann = x - 3, y
        taken.append(box)
