"""Puts what the benchmarks printed into docs/figures.md, and draws the README's chart from that.

In the page, each table follows a comment: `<!-- its title | a column -->`. The column, if one is
named, is repeated from the run on the oldest JAX. A table that was not printed stays as it is.
"""

import argparse
import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
ROWS = r"((?:\|.*\n)+)"
SLOT = re.compile(rf"<!-- (.+?)(?: \| (.+))? -->\n\n{ROWS}")
# A bar's label, then the table, the start of the row and the column that hold its ratio.
BARS = {
    "Search, against mctx": [
        ("Stochastic MuZero, 50 simulations", "Searches", "stochastic, 128 x 4, 50 |", 3),
        ("the same, 200 simulations", "Searches", "stochastic, 128 x 4, 200", 3),
        ("the same, 50 on a large network", "Searches", "stochastic, 128 x 4, 50, 3", 3),
        ("MuZero, 82 actions", "Searches", "MuZero, 64 x 82", 3),
    ],
    "Branches and loops, against stock JAX": [
        ("Maze with resets (jax.vmap)", "Branches", "Maze", 4),
        ("mahjong with resets (jax.vmap)", "Branches", "sparrow_mahjong", 4),
        ("Diffrax solves (jax.vmap)", "Branches", "Van der Pol", 4),
        ("gradient of 8 experts (select)", "8 three-layer MLP experts", "gradient", 5),
    ],
    "ODE gradients, against Diffrax": [
        ("non-stiff", "SIR gradient", "Diffrax, forward mode", 2),
        ("stiff", "Robertson gradient", "Diffrax", 2),
    ],
    "Circuits, against libcirkit": [
        ("log_prob, 16 variables", "Hidden Chow-Liu", "nltcs | `log_prob` |", 4),
        ("log_prob, 180 variables", "Hidden Chow-Liu", "dna | `log_prob` |", 4),
    ],
}


def cells(row):
    return [cell.strip() for cell in row[1:-1].split("|")]


def printed_tables(path):
    tables, text = {}, path.read_text(encoding="utf-8")
    for title, lines in re.findall(rf"^([^|\n].*)\n\n{ROWS}", text, re.MULTILINE):
        rows = list(map(cells, lines.splitlines()))
        tables.setdefault(title, rows[:2]).extend(rows[2:])
    return tables


def with_older(rows, older, column, version):
    if [row[0] for row in rows] != [row[0] for row in older]:
        raise SystemExit(f"The two runs have different rows in the table with {rows[-1][0]!r}.")
    index = rows[0].index(column) + 1
    repeats = [f"on {version}", *(row[index - 1] for row in older[1:])]
    return [[*row[:index], cell, *row[index:]] for row, cell in zip(rows, repeats)]


def updated(page, newest, oldest):
    tables, older = printed_tables(newest), printed_tables(oldest)
    version = re.search(r"JAX [\d.]+", oldest.read_text(encoding="utf-8"))[0]

    def refill(slot):
        title, column, old = slot.groups()
        if (rows := tables.get(title)) is None:
            return slot[0]
        if column and title in older:
            rows = with_older(rows, older[title], column, version)
        return slot[0].removesuffix(old) + "".join(f"| {' | '.join(row)} |\n" for row in rows)

    return SLOT.sub(refill, page)


def ratio_in(page, title, start, column):
    (rows,) = (rows for name, _, rows in SLOT.findall(page) if name.startswith(title))
    (row,) = (row for row in rows.splitlines() if row.startswith(f"| {start}"))
    return float(cells(row)[column].removesuffix("x").replace(",", ""))


def draw(page, path):
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure = Figure((8, 3.2), layout="constrained")
    grid = figure.subplots(2, 2, sharex=True, height_ratios=[2, 1])
    for number, (axes, (title, bars)) in enumerate(zip(grid.flat, BARS.items())):
        ratios = [ratio_in(page, *where) for _, *where in bars]
        labels, lengths = [bar[0] for bar in bars], [x - 1 for x in ratios]
        drawn = axes.barh(labels, lengths, left=1, color=f"C{number}")
        axes.bar_label(drawn, [f"{x:.{int(x < 10)}f}x" for x in ratios], padding=3)
        axes.set_title(title, loc="right", fontweight="bold", fontsize=9)
        axes.set(xscale="log", xlim=(1, 150), xticks=[1, 10, 100], xticklabels=[1, 10, 100])
        axes.invert_yaxis()
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("times as fast, on 2 CPU cores", fontsize=9)
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("newest", type=Path, help="the output on the newest JAX")
    parser.add_argument("oldest", type=Path, help="the output on the oldest JAX")
    path = DOCS / "figures.md"
    page = updated(path.read_text(encoding="utf-8"), **vars(parser.parse_args()))
    path.write_text(page, encoding="utf-8")
    draw(page, DOCS / "headline.svg")
