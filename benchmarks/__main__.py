"""Races jaxapply against each peer that is installed."""

import argparse
import os
import re
import warnings
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Otherwise JAX leaves PyTorch little of a GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")  # Only the races of data parallelism use both.

from . import everyday, ops, report, rows, transforms
from .race import race, settings

# A suite yields the name of each race, and a function that builds its contenders.
SUITES = {
    suite.__name__: suite
    for suite in (
        *(ops.dense, ops.bfloat16, ops.undonated, ops.sizes),
        *(transforms.apply_gradients, transforms.two_calls, transforms.rounding, transforms.tree),
        *(
            rows.rows,
            rows.variants,
            rows.adamw,
            rows.scaling,
            rows.shares,
            rows.compiles,
            rows.sparse,
        ),
        *(everyday.everyday, everyday.growth, everyday.by_nature),
        ops.eager,
    )
}

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
add = parser.add_argument
add("--only", nargs="+", choices=SUITES, default=SUITES, help="the suites to run")
add("--match", type=re.compile, default="", metavar="REGEX", help="search in 'suite: race'")
add("--list", action="store_true", help="name the races instead of running them")
add("--rounds", type=int, default=settings.rounds, help="turns for each contender")
add("--scale", type=int, default=1, help="shrink the arrays by this factor")
add("--write", type=Path, metavar="PAGE.md", help="write the tables, and a chart as PAGE.png")
options = parser.parse_args()

warnings.filterwarnings("ignore", "jit: .* densely")  # Some races are of such steps.
settings.rounds, settings.scale = options.rounds, options.scale

chosen = {
    suite: {work: x for work, x in SUITES[suite]() if options.match.search(f"{suite}: {work}")}
    for suite in options.only
}
if not any(chosen.values()):
    parser.error("--match matches no race; --list names them")
if options.list:
    print(*(f"{suite}: {work}" for suite in chosen for work in chosen[suite]), sep="\n")
    parser.exit()

print(report.machine())
sections, results = [], {}
for suite in filter(chosen.get, chosen):
    races = [race(work, build()) for work, build in chosen[suite].items()]
    results |= {f"{suite}: {x.work}": x for x in races}
    sections.append(f"## {SUITES[suite].__doc__}\n\n{report.table(races)}")
    print(f"\n{sections[-1]}", flush=True)
if options.write:
    report.write(options.write, sections, results)
