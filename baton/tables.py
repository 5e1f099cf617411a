"""Tables in the terminal."""

from collections.abc import Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from baton.client import printable


def print_table(rows: Sequence[Mapping[str, str]]) -> None:
    """Prints rows under the first row's keys as headings. No cell is ever cut short to fit."""
    if not rows:
        return
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for index, heading in enumerate(rows[0]):
        table.add_column(heading, justify="right" if index else "left")
    for row in rows:
        table.add_row(*map(printable, row.values()))
    Console(width=10_000, markup=False, emoji=False, highlight=False).print(table)
