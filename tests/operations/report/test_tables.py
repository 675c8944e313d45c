"""Tests for the report's tables with 100,000 tasks, 5,000 revisions and 600 campaigns."""

import pytest
from msgspec.structs import replace
from selenium.webdriver import Keys
from selenium.webdriver.support.select import Select

from forgestore import Store
from forgestore.operations.report import data
from forgestore.operations.report.page import render_report
from tests.helpers.common import make_task


@pytest.fixture(scope="module")
def large_report(tmp_path_factory):
    """A report built by replicating one task's data, since adding that many tasks is slow."""
    directory = tmp_path_factory.mktemp("large")
    store = Store.init(directory / "store")
    store.add(make_task(directory / "task"))
    with store._open_workspace() as workspace:
        report_data = data.collect_report_data(workspace, "main")
    tasks = [
        replace(
            report_data.tasks[0],
            task_id=f"Task-{index:05}",
            campaign=f"c{index % 600}",
            labels={"team": "odd" if index % 2 else "even"},
            solve_rate=index / 100_000 or None,
        )
        for index in range(100_000)
    ]
    stats = replace(report_data.stats, attempted=2, solved=1, rate=0.5, low=0.1, high=0.9)
    groups = {
        "campaign": [replace(stats, value=f"c{index}", attempted=index + 2) for index in range(600)]
    }
    log = [replace(report_data.log[0], note=f"note {index}", tasks=index) for index in range(5000)]
    page = render_report(replace(report_data, tasks=tasks, stats=stats, groups=groups, log=log))
    (directory / "report.html").write_text(page)
    return directory / "report.html"


def test_large_tables_support_search_sort_and_paging_by_keyboard(large_report, browser):
    assert large_report.stat().st_size < 8 << 20
    page = browser.open_page(large_report)

    def get_task_numbers():
        return [int(text[5:]) for text in page.get_column("tasks", "Task")]

    assert (get_task_numbers(), page.get_text("#tasks output")) == (
        list(range(25)),
        "1\N{EN DASH}25 of 100,000",
    )
    page.find_button("tasks", "Next").send_keys(Keys.ENTER)
    assert get_task_numbers() == list(range(25, 50))

    page.find_button("tasks", "Rate").send_keys(Keys.ENTER)
    assert get_task_numbers()[0] == 99_999
    assert page.get_column("tasks", "Rate")[0] == ">99%"
    page.find_button("tasks", "Rate").send_keys(Keys.ENTER)
    sort_states = page.evaluate_all("#tasks [aria-sort]", "[element.textContent, element.ariaSort]")
    assert sort_states == [["Rate", "ascending"]]
    assert get_task_numbers()[0] == 1
    page.find_button("tasks", "Last").send_keys(Keys.ENTER)
    assert get_task_numbers()[-2:] == [99_999, 0], "a task with no rate comes last"

    page.select_element("#tasks input").send_keys("ODD k-7777")
    assert get_task_numbers() == [77_771, 77_773, 77_775, 77_777, 77_779]
    page.select_element("#tasks select").send_keys("c377")
    assert Select(page.select_element("#tasks select")).first_selected_option.text == "c377"
    assert get_task_numbers() == [77_777]
    page.select_element("#tasks input").send_keys("(")
    assert (get_task_numbers(), page.get_text("#tasks output")) == ([], "Nothing matches")

    page.select_element("#ledger input").send_keys("4999")
    assert "note 4999" in page.get_column("ledger", "Note")

    assert len(page.get_rows("#by-campaign")) == 1 + 8 + 1
    assert page.get_rows("#by-campaign")[1][0] == "c599"
    page.select_element("#by-campaign input").send_keys(Keys.SPACE)
    assert len(page.get_rows("#by-campaign")) == 1 + 500 + 1
    assert "the other 100" in page.get_text("#by-campaign")
    assert (page.read_console_messages(), page.read_request_urls()) == ([], [large_report.as_uri()])
