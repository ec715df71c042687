"""Reads the tables of RESULTS.md."""

import re
from pathlib import Path

RESULTS = Path(__file__).parent / "RESULTS.md"
DOCS = Path(__file__).parent.parent / "docs"
ROWS = r"((?:\|.*\n)+)"
SLOT = re.compile(rf"^\*\*(.+)\*\*(?: <!-- (.+) -->)?\n\n{ROWS}", re.MULTILINE)


def cells(row):
    return [cell.strip() for cell in row[1:-1].split("|")]


def number(cell):
    return float(cell.removesuffix("x").replace(",", ""))


def cell(results, title, start, column):
    """Returns a cell of the table with a title, in the row whose first cells are `start`."""
    (table,) = (rows for name, _, rows in SLOT.findall(results) if name == title)
    header, *rows = table.splitlines()
    (row,) = (row for row in rows if row.startswith(f"| {start} |"))
    return cells(row)[cells(header).index(column)]
