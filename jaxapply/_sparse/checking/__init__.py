"""Finds the lookups and the passes of any program, without the help of the analysis.

A *pass* is an equation that reads or makes a value near the size of a table, other than to look up
or write a few of its elements. A sweep is none, since it is a loop of such lookups and writes. So
whatever the analysis has missed shows here, in the program that will really run.

    contents   what a value is to a table, and what an equation makes of that
    walking    follows the tables through a program, and lists the equations that it meets
    visits     those of the equations that look up a few rows, or add to them
    passes     those that read or write all the rows
"""

from .contents import Site, Table
from .passes import Passes, passes_in
from .visits import Visit, visits_in

__all__ = ["Passes", "Site", "Table", "Visit", "passes_in", "visits_in"]
