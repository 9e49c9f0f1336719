"""Races as Markdown tables and a chart."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import jax
import numpy as np

from . import peers
from .race import settings


def machine():
    info = Path("/proc/cpuinfo")
    model = re.search("model name.*: (.*)", info.read_text()) if info.exists() else None
    cpu = f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores"
    hardware = cpu if jax.default_backend() == "cpu" else jax.devices()[0].device_kind
    versions = [f"{name} {version(name)}" for name in ("jax", "optax")]
    versions += [f"{x.__name__} {x.__version__}" for x in (peers.tf, peers.torch) if x]
    return f"{hardware}; Python {platform.python_version()}, {', '.join(versions)}"


def _duration(seconds):
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def _rivals(races):
    return list(dict.fromkeys(name for race in races for name in list(race.seconds)[1:]))


def table(races):
    def cell(race, peer):
        if peer not in race.seconds:
            return ""
        low, middle, high = race.speed(peer)
        return f"**{middle:.2f}** ({low:.2f} to {high:.2f})"

    columns = {"Work": lambda race: race.work, "Time": lambda race: _duration(race.median())}
    if races[0].traffic:
        columns["GB/s"] = lambda race: f"{race.traffic / race.median() / 1e9:.0f}"
    columns |= {f"Speed over {x}": lambda race, x=x: cell(race, x) for x in _rivals(races)}
    lines = [columns, ["---"] * len(columns), *([f(x) for f in columns.values()] for x in races)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def write(path, sections):
    """Writes the page at `path`, with its chart beside it."""
    chart = path.with_suffix(".png")
    _draw(chart, sections)
    parts = [
        f"# Benchmark on {jax.default_backend().upper()}, JAX {jax.__version__}",
        f"{machine()}. Written by `python -m benchmarks --write`: medians of {settings.rounds} "
        "rounds,\nwith quartiles in brackets. A speed above 1 means that jaxapply is faster. "
        "[Performance](../performance.md)\ngives the method.",
        f"![Speed over each peer]({chart.name})",
        *(f"## {title}\n\n{table(races)}" for title, races in sections.items()),
    ]
    path.write_text("\n\n".join(parts) + "\n")


def _draw(path, sections):
    from matplotlib.figure import Figure

    charted = {
        title: [race for race in races if len(race.seconds) > 1]
        for title, races in sections.items()
        if re.match("Dense ops, 2.24 float32|Transform|Row steps|Sparse", title)
    }
    heights = [len(races) + 2 for races in charted.values()]
    figure = Figure((7.5, 0.2 * sum(heights) + 1), layout="constrained")
    panels = figure.subplots(len(heights), sharex=True, height_ratios=heights, squeeze=False)
    colours = {}
    for (axes,), (title, races) in zip(panels, charted.items(), strict=True):
        for peer in _rivals(races):
            rows = [i for i, race in enumerate(races) if peer in race.seconds]
            low, middle, high = np.transpose([races[i].speed(peer) for i in rows])
            colour = colours.setdefault(peer.split()[0], f"C{len(colours)}")
            errors = middle - low, high - middle
            axes.errorbar(middle, rows, xerr=errors, fmt="o", ms=4, color=colour, label=peer)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_yticks(range(len(races)), [race.work.strip("`") for race in races], fontsize=8)
        axes.set(xscale="log", ylim=(len(races), -1))
        axes.set_title(title.replace("`", ""), fontsize=9, loc="left")
        axes.legend(fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
        axes.grid(alpha=0.3)
    ticks = [0.25, 0.5, 1, 2, 4, 8, 16, 32]
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_xlabel("jaxapply's speed over the peer's (right of the line is faster)")
    figure.savefig(path, dpi=90)
