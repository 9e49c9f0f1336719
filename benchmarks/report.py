"""Races as Markdown tables and a chart."""

import datetime
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import jax

import jaxapply

from . import peer_models, peers
from .race import ON_CPU, settings

# The chart's bars: a label, the race, and the peer.
HEADLINES = [
    ("AdamW under ja.jit, a step a call", "adamw: a step a call under `ja.jit`", "dense Optax"),
    ("AdamW under sparse, in a scan", "adamw: in a scan of 500", "dense Optax"),
    ("Adam under jit_keras", "keras: Adam, embedding", "plain Keras"),
    ("A whole DLRM step", "whole: Adagrad, DLRM, `ja.jit`", "Optax"),
    ("A whole MLP step", "whole: AdamW, MLP of 12 x 1,024², 16 examples, `ja.jit`", "Optax"),
    ("A whole transformer step", "whole: AdamW, transformer, `ja.jit`", "Optax"),
    ("FTRL", "dense: ApplyFtrl", "TensorFlow"),
    ("AddSign", "dense: ApplyAddSign", "TensorFlow"),
    ("Adam", "dense: ApplyAdam", "TensorFlow"),
    ("Adam in bfloat16", "bfloat16: ApplyAdam", "TensorFlow"),
    ("Adagrad on embedding rows", "rows: Adagrad, embedding, `ja.jit`", "TensorFlow"),
    ("FTRL on hashed features", "rows: FTRL, wide", "TensorFlow"),
    ("Eager SGD, 1,000 elements", "eager: ApplyGradientDescent, on Refs", "TensorFlow"),
    ("Adam, against the fused kernel", "dense: ApplyAdam", "PyTorch"),
    ("Adagrad on embedding rows", "rows: Adagrad, embedding, `ja.jit`", "PyTorch"),
    ("Adagrad on embedding rows", "rows: Adagrad, embedding, `ja.jit`", "FBGEMM"),
    ("Row-wise Adagrad", "rows: rowwise_adagrad, embedding", "FBGEMM"),
    ("26 tables with bags", "variants: 26 tables with bags, gradient given", "FBGEMM"),
    ("A whole DLRM step", "whole: Adagrad, DLRM, `ja.jit`", "PyTorch with FBGEMM"),
]
COLOURS = {"TensorFlow": "#e69f00", "PyTorch": "#cc79a7", "FBGEMM": "#009e73", "Optax": "#0072b2"}
COLOURS |= {"dense Optax": "#56b4e9", "plain Keras": "#d55e00", "PyTorch with FBGEMM": "#777777"}


def machine():
    info = Path("/proc/cpuinfo")
    model = re.search("model name.*: (.*)", info.read_text()) if info.exists() else None
    cpu = f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores"
    hardware = cpu if ON_CPU else jax.devices()[0].device_kind
    versions = [f"{name} {version(name)}" for name in ("jax", "optax")]
    versions += [
        f"{x.__name__} {x.__version__}" for x in (peers.tf, peers.torch, peers.fbgemm) if x
    ]
    versions += [f"keras {version('keras')}"] if peer_models.HAS_KERAS else []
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
        form = ".3f" if middle < 0.2 else ".2f" if middle < 20 else ".0f"
        return f"**{middle:{form}}** ({low:{form}} to {high:{form}})"

    columns = {"Work": lambda race: race.work, "Time": lambda race: _duration(race.median())}
    columns |= {f"Speed over {x}": lambda race, x=x: cell(race, x) for x in _rivals(races)}
    lines = [columns, ["---"] * len(columns), *([f(x) for f in columns.values()] for x in races)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def section(title, races):
    day, release = datetime.date.today(), jaxapply.__version__
    return f"## {title}\n\n{table(races)}\n\nMeasured on {day}, with jaxapply {release}."


def _introduction():
    """What all the sections of a page have in common."""
    shrunk = f" The arrays were shrunk {settings.scale} times." if settings.scale > 1 else ""
    return (
        f"# Benchmark on {jax.default_backend().upper()}, JAX {jax.__version__}\n\n"
        f"{machine()}. Written by `python -m benchmarks --write`: medians of {settings.rounds} "
        "rounds\n(1 to 3 for compile times), with quartiles in brackets. A speed above 1 means "
        f"that jaxapply is faster.{shrunk}\n[Performance](../performance.md) gives the method."
    )


def can_be_renewed(path):
    """Whether a page is new, or was measured with this hardware, these versions and options."""
    return not path.exists() or path.read_text("utf-8").startswith(_introduction())


def write(path, titles, renewed):
    """Writes a page, and beside it a chart of its headline races.

    `titles` has the title of every suite, and `renewed` the sections of those that were run. The
    page keeps its other sections, if it `can_be_renewed`.
    """
    old = path.read_text("utf-8") if path.exists() and can_be_renewed(path) else ""
    by_title = {x.partition("\n")[0]: f"## {x.strip()}" for x in old.split("\n## ")[1:]}
    sections = {suite: renewed.get(suite) or by_title.get(x) for suite, x in titles.items()}
    sections = {suite: x for suite, x in sections.items() if x}
    speeds = {key: x for suite in sections for key, x in _speeds(suite, sections[suite])}
    bars = [(label, peer, speeds[x, peer]) for label, x, peer in HEADLINES if (x, peer) in speeds]
    parts = [_introduction()]
    if bars:
        _draw(chart := path.with_suffix(".png"), bars)
        parts.append(f"![Speed over each peer]({chart.name})")
    path.write_text("\n\n".join([*parts, *sections.values()]) + "\n", "utf-8")


def _speeds(suite, section):
    """Each race and peer of a section, with its median as the page has it."""
    lines = (x for x in section.splitlines() if x.startswith("|"))
    header, _, *rows = ([cell.strip() for cell in x.split("|")[1:-1]] for x in lines)
    for row in rows:
        for column, cell in zip(header, row, strict=True):
            if cell.startswith("**"):
                peer = column.removeprefix("Speed over ")
                yield (f"{suite}: {row[0]}", peer), float(cell.split("**")[1])


def _draw(path, bars):
    from matplotlib.figure import Figure

    figure = Figure((8, 0.3 * len(bars) + 1.4), layout="constrained")
    axes = figure.subplots()
    for peer, colour in COLOURS.items():
        if speeds := {i: speed for i, (_, name, speed) in enumerate(bars) if name == peer}:
            lengths = [x - 1 for x in speeds.values()]
            drawn = axes.barh(list(speeds), lengths, 0.7, left=1, color=colour, label=peer)
            axes.bar_label(drawn, [f"{x:.3g}" for x in speeds.values()], padding=4)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.use_sticky_edges = False
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(bars)), [label for label, _, _ in bars])
    axes.set_ylim(len(bars) - 0.4, -0.6)
    axes.set_xlabel("jaxapply's speed over the peer's (right of the line is faster)")
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)
