"""The report as a page in a real browser, and as Markdown."""

import shutil

import pytest
from markdown_it import MarkdownIt

from harness import ROOT, Trace, analyze, report

BROKEN = ROOT / "samples" / "traces" / "vanishing-gradient.parquet"
SHOWN = "#layers tbody tr:not([hidden])"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "report.html"
    assert f"wrote the page to {path}" in analyze(BROKEN, "--html", path, "--no-plots", status=1).stdout
    assert list(path.parent.iterdir()) == [path]
    return path


def column(browser, heading):
    at = browser.each("#layers th").index(heading)
    return browser.each(SHOWN, f"it.cells[{at}].textContent")


def sort_by(browser, heading):
    browser.click(f"#layers th:nth-child({browser.each('#layers th').index(heading) + 1}) button")


def test_the_page_has_findings_then_plots_then_layers_and_fetches_nothing(browser, page):
    browser.open(page)
    cause = report(BROKEN)["findings"][0]
    assert browser.each("h1") == [f"error[vanishing-gradient] {cause['message'].splitlines()[0]}"]
    assert cause["hint"] in browser.each("article")[0] and "Led to error[flat-loss]" in browser.each("article")[0]
    assert browser.each("section", "it.id") == ["findings", "plots", "layers"]
    assert browser.each("img", "it.naturalWidth") == [1200] * 6
    assert (
        browser.each("article a", "it.hash") == ["#plot-gradient-by-depth"] == ["#" + browser.each("img", "it.id")[0]]
    )
    assert browser.evaluate("document.documentElement.scrollWidth <= innerWidth")
    requests = [event["request"]["url"] for event in browser.seen("Network.requestWillBeSent")]
    assert [url for url in requests if not url.startswith("data:")] == [page.as_uri()]
    assert browser.seen("Log.entryAdded") == browser.seen("Runtime.exceptionThrown") == []


def test_the_policy_blocks_a_request_that_the_page_comes_to_make(browser, page, tmp_path):
    (script := tmp_path / "script.js").write_text("document.title = 'fetched'")
    (changed := tmp_path / "changed.html").write_text(f'{page.read_text()}<script src="{script.as_uri()}"></script>')
    browser.open(changed)
    assert browser.evaluate("document.title") == "traintape: vanishing-gradient"


def test_the_table_agrees_with_the_rows(browser, page):
    browser.open(page)
    at, trace = column(browser, "Layer").index("head"), Trace(BROKEN)
    late = trace.of("grad").filter(trace.of("grad")["name"].str.starts_with("head."), trace.of("grad")["step"] >= 90)
    norms = sorted((rows["l2"] ** 2).sum() ** 0.5 for rows in late.partition_by("step"))
    assert float(column(browser, "Gradient norm")[at]) == pytest.approx(norms[5], rel=5e-3)
    cells = [column(browser, heading)[at] for heading in ("Class", "Output shape", "Parameters")]
    assert cells == ["Linear", "[32, 10]", "650"]
    assert "vanishing-gradient" in column(browser, "Findings")[0]


def test_the_table_sorts_by_value_with_empty_cells_last(browser, page):
    browser.open(page)
    in_order = column(browser, "Layer")
    for is_descending in (False, True):
        sort_by(browser, "Gradient norm")
        cells = column(browser, "Gradient norm")
        norms = [float(cell) for cell in cells[:14]]
        assert norms == sorted(norms, reverse=is_descending) and min(norms) < 1e-9 and set(cells[14:]) == {""}
    sort_by(browser, "Layer")
    assert [name for name in column(browser, "Layer") if "encoder." in name] == [f"encoder.{n}" for n in range(24)]
    sort_by(browser, "#")
    assert column(browser, "Layer") == in_order


def test_the_table_filters_by_name_and_class(browser, page):
    browser.open(page)
    browser.type("#layers input", "enc*.2")
    assert column(browser, "Layer") == [f"encoder.{number}" for number in (2, 20, 21, 22, 23)]
    assert browser.each("#layers output") == ["5 of 29 layers"]
    browser.type("#layers input", "SIGMOID")
    sort_by(browser, "Output RMS")
    assert column(browser, "Class") == ["Sigmoid"] * 12


def test_a_page_that_cannot_be_written_does_not_cost_the_report_or_a_trace(path):
    shutil.copy(BROKEN, path)
    done = analyze(path, "--no-plots", "--html", path / "report.html", status=2)
    assert done.stdout.startswith("error[vanishing-gradient]") and "cannot write" in done.stderr
    assert "a trace's name" in analyze("--html", path, BROKEN, status=2).stderr
    assert path.read_bytes() == BROKEN.read_bytes()


def test_the_markdown_reads_as_the_report_does_and_names_no_local_path(path):
    shutil.copy(BROKEN, path)
    done = analyze(path, "--format", "markdown", status=1)
    rendered, cause = MarkdownIt("js-default").render(done.stdout), report(BROKEN)["findings"][0]
    headline, *evidence = cause["message"].splitlines()
    assert rendered.startswith(f"<p><strong>error[vanishing-gradient]</strong>: {headline}</p>\n<table>")
    assert all(f"<li>{line}</li>" in rendered for line in evidence) and cause["hint"] in rendered
    assert str(path.parent) not in done.stdout and str(path.with_suffix(".plots")) in done.stderr
