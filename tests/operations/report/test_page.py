"""Tests for the report as Chromium renders it."""

import json
import os

import pytest

from forgestore import Store
from tests.helpers.common import make_tar, make_task, run_cli, run_cli_json
from tests.helpers.images import make_image

MARKUP = "</script><!--<img src=x onerror=alert(1)>&amp;\"'{{7*7}}"
SOLUTION_TEXT = "".join(
    f"sesame_{index} = open_the_cave(password_{index}, lantern, {index})\n" for index in range(9)
)


@pytest.fixture
def store_with_results(store, tmp_path, run_recorder):
    for name, shape in {"a": "fix", "b": "fix", "c": "port", "d": "port"}.items():
        make_task(tmp_path / shape / name, metadata=f'shape = "{shape}"')
    store.add(tmp_path / "fix", campaign="spring", note="the first")
    store.add(tmp_path / "port", campaign="autumn")
    store.pin("ports", where="shape=port")
    run_recorder({"a": "solved solved", "b": "solved failed error", "c": "stopped failed error"})
    return store


def test_report_rates_match_stats_and_exclude_errors(store_with_results, report_opener):
    page = report_opener(store_with_results)
    stats = store_with_results.stats(by="shape")
    assert f"50.0% 95% interval {stats.low:.1%} to {stats.high:.1%}" in page.get_text("#headline")
    assert [row[:2] + row[3:] for row in page.get_rows("#by-shape")[1:]] == [
        ["fix", "75.0%", "3/4", "2", "0", "1"],
        ["port", "0.0%", "0/2", "1", "1", "1"],
    ]
    assert [row[0] for row in page.get_rows("#by-campaign")] == ["By campaign", "spring", "autumn"]
    endpoints_expression = (
        "[element.x1, element.x2].map(end => end.baseVal.valueInSpecifiedUnits / 100)"
    )
    for interval, group in zip(
        page.evaluate_all("#by-shape .interval", endpoints_expression), stats.groups, strict=True
    ):
        assert interval == pytest.approx([group.low, group.high], abs=1e-4)
    assert page.evaluate_all("#rate-histogram .count", "element.textContent") == ["1", "1", "1"]
    assert page.get_rows("#pass-at-k")[-1] == ["k = 2", "66.7%", "3 tasks"]
    assert "(run nightly)" in page.get_text("#rates")
    assert "no record of 1 task." in page.get_text("#rates")
    assert page.get_column("tasks", "Solved") == ["2/2", "1/2", "0/2", ""]
    assert page.get_column("ledger", "Note") == ["nightly", "", "the first"]
    assert page.get_column("benches", "Bench") == ["ports"]
    page.select_element("#tasks input").send_keys(store_with_results.ls()[1].digest)
    assert page.get_column("tasks", "Task") == ["b"]


def test_bench_report_covers_only_that_bench(store_with_results, report_opener):
    bench = store_with_results.benches()[0]
    store_with_results.pin("all")
    store_with_results.retire("c", note="too hard")
    page = report_opener(store_with_results, "ports")
    assert page.get_text("h1") == "Bench ports"
    assert bench.digest in page.get_text("header")
    assert page.evaluate_all("#headline .value", "element.textContent") == ["2", "0", "0.0%", "2"]
    assert page.get_column("tasks", "Task") == ["c", "d"]
    assert page.get_column("benches", "Bench") == ["ports"]
    assert page.get_column("ledger", "Action") == ["add", "add"]


def test_report_shows_results_of_previous_version_as_stale(
    store_with_results, report_opener, tmp_path
):
    store_with_results.add(
        make_task(tmp_path / "fix" / "a", {"instruction.md": "Do another thing.\n"})
    )
    page = report_opener(store_with_results)
    assert "2 results" in page.get_text("#stale")
    assert "1/4" in page.get_rows("#overall")[0]


def test_report_groups_by_run_and_shows_no_rate_for_only_errors(
    store, pool, run_recorder, report_opener
):
    store.add(pool)
    run_recorder({"alpha": "error"}, "broken")
    assert report_opener(store).get_rows("#overall") == [
        ["All tasks", "no attempts", "1", "0", "1"]
    ]
    run_recorder({"alpha": "solved"}, "fixed")
    assert [row[:2] for row in report_opener(store).get_rows("#by-run")[1:]] == [
        ["fixed", "100.0%"],
        ["broken", "no attempts"],
    ]


def test_report_of_empty_store_suggests_next_command(store, pool, report_opener):
    assert "forgestore add" in report_opener(store).get_text("main")
    store.add(pool)
    assert "forgestore runs add" in report_opener(store).get_text("#rates")
    store.retire(["alpha", "beta", "gamma"], note="all of them")
    assert "Tasks 0 3 retired" in report_opener(store).get_text("#headline")


def test_report_escapes_user_markup(store, tmp_path, run_recorder, report_opener):
    task_id = "<img src=x onerror=alert(1)><!--"
    bench_name = "</title></script><b>&amp;"
    make_task(tmp_path / "pool" / task_id, metadata=f"shape = {json.dumps(MARKUP)}")
    make_task(tmp_path / "pool" / os.fsdecode(b"caf\xe9"))
    revision_fields = {"note": f"{MARKUP}\u202e", "campaign": MARKUP, "pipeline": MARKUP}
    store.add(tmp_path / "pool", labels={"by": MARKUP}, **revision_fields)
    run_recorder({task_id: "solved"}, MARKUP, model=MARKUP)
    store.pin(bench_name)
    page = report_opener(store, bench_name)
    assert page.title == f"{bench_name} · forgestore"
    assert page.get_text("h1") == f"Bench {bench_name}"
    assert page.get_column("benches", "Bench") == [bench_name]
    assert page.get_column("tasks", "Task") == [task_id, "caf\\udce9"]
    assert page.get_column("tasks", "Labels") == [f"by={MARKUP}"] * 2
    assert page.get_column("ledger", "Note") == [MARKUP, f"{MARKUP}\\u202e"]
    assert page.get_column("ledger", "Pipeline") == ["", MARKUP]
    assert page.get_rows("#by-shape")[1][0] == page.get_rows("#by-campaign")[1][0] == MARKUP
    assert f"(model {MARKUP}, run {MARKUP})" in page.get_text("#rates")
    assert page.evaluate_all("img, h1 b", "element.outerHTML") == []


def test_content_security_policy_blocks_injected_script(store_with_results, browser, tmp_path):
    path = tmp_path / "report.html"
    store_with_results.report(path)
    path.write_text(path.read_text().replace("<main>", "<main><script>document.title=1</script>"))
    assert browser.open_page(path).title == "Task pool · forgestore"
    assert "Content Security Policy" in browser.read_console_messages()[0]


def test_report_shows_leak_verdict_without_solution_text(
    store, tmp_path, run_recorder, report_opener
):
    files = {
        "solution/solve.sh": f"#!/bin/sh\ncat > /app/main.py <<'END'\n{SOLUTION_TEXT}END\n",
        "GATE.json": json.dumps(
            {"empty": {"reward": 1, "tail": SOLUTION_TEXT}, "oracle": {"reward": 1}}
        ),
    }
    task = make_task(tmp_path / "task", files, 'hint = "say sesame"')
    make_image(tmp_path / "image.tar", [make_tar({"opt/sesame.py": SOLUTION_TEXT.encode()})])
    store.add(task, image=tmp_path / "image.tar", allow_leaks=True)
    run_recorder({"task": "failed"}, reason=SOLUTION_TEXT)
    page = report_opener(store)
    assert "1 leak" in page.get_text("#headline")
    assert ["leak", "1", "100%"] in page.get_rows("#verdicts")
    assert ["empty-passes", "1", "100%"] in page.get_rows("#verdicts")
    assert page.get_column("ledger", "Action")[-1] == "add (allowed leaks)"
    html = (tmp_path / "report.html").read_text()
    assert "sesame" not in html
    assert str(tmp_path) not in html


def test_clone_report_shows_no_saving_until_pool_is_fetched(store, tmp_path, report_opener):
    store.add(make_task(tmp_path / "task", {"tests/data": b"0123456789" * 500_000}))
    store.push(tmp_path / "remote")
    assert "MB saved" in report_opener(store).get_text("#storage")
    clone = Store.clone(tmp_path / "remote", tmp_path / "clone")
    assert "has not fetched" in report_opener(clone).get_text("#storage")
    assert clone.status().absent == 1
    clone.show("task")  # fetches the listing but not the files
    assert clone.status().absent == 0
    assert "saved" not in report_opener(clone).get_text("main")
    clone.checkout("main", tmp_path / "out")
    assert "Storage saved" in report_opener(clone).get_text("#headline")


def test_report_fits_narrow_viewport_and_supports_dark_theme(store_with_results, report_opener):
    page = report_opener(store_with_results, width=360, scheme="dark")
    assert page.evaluate_all("html", "element.scrollWidth") == [360]
    background_colors = page.evaluate_all("body", "getComputedStyle(element).backgroundColor")
    assert background_colors == ["rgb(18, 22, 27)"]


def test_report_command_replaces_file_atomically(store_with_results, tmp_path):
    path = tmp_path / "out" / "page.html"
    command = ("--store", store_with_results.path, "report")
    error_output = run_cli(*command, "-o", path, status=1).stderr
    assert f"directory {path.parent} does not exist" in error_output
    path.parent.mkdir()
    path.write_text("before")
    assert "did you mean ports" in run_cli(*command, "port", "-o", path, status=1).stderr
    assert path.read_text() == "before"
    assert run_cli_json(*command, "ports", "-o", path) == {
        "path": str(path),
        "bytes": path.stat().st_size,
        "tasks": 2,
        "revision": store_with_results.benches()[0].revision,
    }
    assert os.listdir(path.parent) == ["page.html"]
