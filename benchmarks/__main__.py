"""Races jaxapply against each peer that is installed."""

import argparse
import os
import re
import time
import warnings
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Otherwise JAX leaves PyTorch little of a GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")  # Only the races of data parallelism use both.
os.environ["KERAS_BACKEND"] = "jax"

from . import everyday, ops, report, rows, transforms, whole
from .race import race, settings

# A suite yields the name of each race, and a function that builds its contenders.
SUITES = {
    suite.__name__: suite
    for suite in (
        *(whole.whole, whole.keras, rows.adamw, rows.rows, rows.variants),
        *(rows.scaling, rows.shares, rows.compiles),
        *(everyday.everyday, everyday.growth, everyday.by_nature),
        *(transforms.apply_gradients, transforms.two_calls, transforms.rounding),
        *(ops.dense, ops.bfloat16, ops.undonated, ops.sizes, rows.sparse, ops.eager),
    )
}

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
add = parser.add_argument
add("--only", nargs="+", choices=SUITES, default=SUITES, help="the suites to run")
add("--match", type=re.compile, default="", metavar="REGEX", help="search in 'suite: race'")
add("--list", action="store_true", help="name the races instead of running them")
add("--rounds", type=int, default=settings.rounds, help="turns for each contender")
add("--scale", type=int, default=1, help="shrink the arrays by this factor")
add("--write", type=Path, metavar="PAGE.md", help="renew these suites there, and PAGE.png")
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

is_partial = set(options.only) != set(SUITES)
if options.write and options.match.pattern:
    parser.error("--write renews whole suites; choose them with --only, and leave out --match")
if options.write and is_partial and not report.can_be_renewed(options.write):
    parser.error(
        f"{options.write} was measured with other hardware, versions or options; "
        "run every suite, or write to another page"
    )

print(report.machine())
titles, sections = {name: x.__doc__ for name, x in SUITES.items()}, {}
for suite in filter(chosen.get, chosen):
    start = time.perf_counter()
    races = [x for work, build in chosen[suite].items() for x in race(work, build())]
    sections[suite] = report.section(titles[suite], races)
    print(f"\n{sections[suite]} It took {time.perf_counter() - start:.0f} s.", flush=True)
if options.write:
    report.write(options.write, titles, sections)
