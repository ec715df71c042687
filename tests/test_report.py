"""The results take whole runs only, and the figures page and the chart show the results."""

import pytest

from benchmarks import report, results, summary

PAGE = "Text.\n\n**Race** <!-- gain -->\n\n| work | gain |\n| --- | --- |\n| a | 1x |\n\nMore.\n"


def run(version, *rows):
    return f"JAX {version}\n\nRace\n\n| work | gain |\n| --- | --- |\n" + "".join(rows)


NEW, OLD = run("0.12.2", "| a | 3x |\n"), run("0.10.2", "| a | 2x |\n")


def test_a_table_is_replaced_and_gets_the_older_figure():
    page = report.updated(PAGE, NEW, OLD)
    assert page.endswith("on JAX 0.10.2 |\n| --- | --- | --- |\n| a | 3x | 2x |\n\nMore.\n")
    assert report.ratio_in(page, "a", "gain") == 3


@pytest.mark.parametrize(
    ("newest", "oldest", "message"),
    [
        (OLD, NEW, "newest JAX first"),
        (NEW, "", "what a benchmark printed"),
        (NEW, "JAX 0.10.2\n", "differ in the rows"),
        (run("0.12.2"), OLD, "cut short"),
    ],
)
def test_a_partial_run_is_refused(newest, oldest, message):
    with pytest.raises(ValueError, match=message):
        report.updated(PAGE, newest, oldest)


def test_the_figures_page_is_that_of_the_results():
    page = summary.page(results.RESULTS.read_text("utf-8"))
    assert page == (results.DOCS / "figures.md").read_text("utf-8")


def test_the_chart_shows_the_results():
    page, chart = (x.read_text("utf-8") for x in (results.RESULTS, results.DOCS / "headline.svg"))
    for bars in report.PANELS.values():
        for label, *where in bars:
            ratio = report.ratio_in(page, *where)
            assert f">{label}<" in chart and f">{ratio:.{int(ratio < 10)}f}x<" in chart
