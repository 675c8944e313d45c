"""Fixtures that share one browser session and open reports in it."""

import json
import os

import pytest

from tests.operations.report.browser import CHROMEDRIVER, CHROMIUM, ReportBrowser


@pytest.fixture(autouse=True)
def _no_fsync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(scope="session")
def browser():
    if not (CHROMIUM and CHROMEDRIVER):
        pytest.skip("chromium and chromedriver are not installed")
    with ReportBrowser() as session:
        yield session


@pytest.fixture
def report_opener(browser, tmp_path):
    """A function that opens a store's report.

    On teardown, assert that the page logged no error and requested only its own file.
    """
    path = tmp_path / "report.html"

    def open_report(store, ref="main", **options):
        store.report(path, ref)
        return browser.open_page(path, **options)

    yield open_report
    assert browser.read_console_messages() == []
    assert browser.read_request_urls() == [path.as_uri()]


@pytest.fixture
def run_recorder(store, tmp_path):
    """A function that records a run, given the space-separated attempt statuses of each task."""

    def record_run(statuses, name="nightly", **fields):
        results = [
            {"task_id": task_id, "attempt": str(index), "status": status, **fields}
            for task_id, attempts in statuses.items()
            for index, status in enumerate(attempts.split())
        ]
        (tmp_path / "results.json").write_text(json.dumps({"results": results}))
        assert store.runs_add(tmp_path / "results.json", name=name).added == len(results)

    return record_run
