"""Races jaxapply against each peer that is installed."""

import argparse
import os
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Otherwise the first library to see a GPU takes nearly all of its memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

from . import ops, report, rows, transforms
from .race import settings

SUITES = {
    suite.__name__: suite
    for suite in (
        *(ops.dense, ops.bfloat16, ops.sizes),
        *(transforms.transforms, transforms.tree),
        *(rows.rows, rows.scaling, rows.sparse),
        ops.eager,
    )
}

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("--only", nargs="+", choices=SUITES, default=SUITES, help="the suites to run")
parser.add_argument("--rounds", type=int, default=settings.rounds, help="turns for each contender")
parser.add_argument("--scale", type=int, default=1, help="shrink the arrays by this factor")
parser.add_argument("--write", type=Path, metavar="PAGE.md", help="write the tables and a chart")
options = parser.parse_args()
settings.rounds, settings.scale = options.rounds, options.scale

print(report.machine())
sections = {}
for name in options.only:
    title = SUITES[name].__doc__
    sections[title] = list(SUITES[name]())
    print(f"\n{title}\n\n{report.table(sections[title])}", flush=True)
if options.write:
    report.write(options.write, sections)
