"""Test that the examples in the docs run, and that their links resolve."""

import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest

from forgestore_cli import main
from tests.helpers import reference_docs
from tests.helpers.common import PROJECT_ROOT, run_git, snapshot_directory

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in PROJECT_ROOT.glob("docs/*.md"))]
FENCED_BLOCK_PATTERN = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
NOT_RUN_PREFIX = "# Needs "


def read_blocks(page, *languages):
    static_text = (PROJECT_ROOT / page).read_text().partition(reference_docs.GENERATED_MARKER)[0]
    return [
        (language, text)
        for language, text in FENCED_BLOCK_PATTERN.findall(static_text)
        if language in languages
    ]


def read_prose(path):
    return FENCED_BLOCK_PATTERN.sub("", path.read_text())


def build_script(page):
    """Join a page's runnable blocks into one shell script, so they share a working directory."""
    return "".join(
        text if language == "sh" else f"python -c {shlex.quote(text)}\n"
        for language, text in read_blocks(page, "sh", "python")
        if not text.startswith(NOT_RUN_PREFIX)
    )


@pytest.fixture(scope="module")
def run_page(tmp_path_factory):
    """A function that runs a page once in a new clone, and returns the clone and the output."""

    @functools.cache
    def run_cached(page):
        clone = tmp_path_factory.mktemp("clone")
        for directory in ("docs/examples", "hooks"):
            shutil.copytree(PROJECT_ROOT / directory, clone / directory)
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        process = subprocess.run(
            ["sh", "-exc", build_script(page)],
            cwd=clone,
            env=os.environ | {"PATH": path},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert process.returncode == 0, process.stderr
        assert "Traceback" not in process.stderr
        return clone, process.stdout

    return run_cached


@pytest.mark.parametrize("page", reference_docs.PAGES)
def test_generated_pages_are_current(page):
    assert (PROJECT_ROOT / page).read_text() == reference_docs.PAGES[page](), "run `make docs`"


@pytest.mark.parametrize("page", [page for page in PAGES if build_script(page)])
def test_page_runs_and_prints_its_text_blocks(run_page, page):
    _, output = run_page(page)
    for _, expected in read_blocks(page, "text"):
        assert expected in output


def test_readme_example_checks_out_the_tasks(run_page):
    directory = run_page("README.md")[0] / "try"
    assert sorted(os.listdir(directory / "bench/tasks")) == ["slugify", "word-count"]
    expected = snapshot_directory(directory / "pool/slugify")
    assert snapshot_directory(directory / "bench/tasks/slugify") == expected
    assert len(os.listdir(directory / "medium/tasks")) == 1


def test_audit_example_finds_and_seals_the_leak(run_page):
    clone, output = run_page("docs/audit.md")
    assert re.search("word-count: leak.*status 4", output, re.DOTALL)
    assert run_git(clone / "try-audit/workspace", "log", "--all", "--format=%s") == "Start\n"


def test_build_page_quotes_its_script():
    [quoted_script] = [
        text for _, text in read_blocks("docs/build.md", "sh") if "forgestore gate" in text
    ]
    script = (PROJECT_ROOT / "docs/examples/forge.sh").read_text()
    assert script.endswith(quoted_script.partition("\n")[2])


def parse_command_line(arguments):
    """Parse a command line without running it, and raise its usage error if it has one."""
    context = main.forgestore.make_context("forgestore", list(arguments))
    while isinstance(group := context.command, click.Group):
        _, arguments, _ = group.make_parser(context).parse_args(list(arguments))
        name, command, arguments = group.resolve_command(context, arguments)
        context = command.make_context(name, list(arguments), context)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if NOT_RUN_PREFIX in (PROJECT_ROOT / page).read_text()]
)
def test_blocks_that_are_not_run_parse(page):
    for language, text in read_blocks(page, "sh", "python"):
        if language == "python":
            compile(text, page, "exec")
        elif text.startswith(NOT_RUN_PREFIX):
            subprocess.run(["sh", "-nc", text], check=True)
            for line in re.findall(r"^forgestore (.*)", text.replace("\\\n", ""), re.MULTILINE):
                parse_command_line(shlex.split(line, comments=True))


@pytest.mark.parametrize("line", ["nothing", "image load", "build --network wide", "gate --no"])
def test_invalid_command_does_not_parse(line):
    with pytest.raises(click.UsageError):
        parse_command_line(line.split())


def find_anchors(path):
    """Return the anchors that GitHub generates for a page's headings."""
    headings = re.findall(r"^#+ (.*)", read_prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    source = PROJECT_ROOT / page
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", read_prose(source)):
        name, _, anchor = link.partition("#")
        target = source.parent / name if name else source
        assert target.exists(), link
        assert not anchor or anchor in find_anchors(target), link


def test_readme_lists_every_page():
    readme = read_prose(PROJECT_ROOT / "README.md")
    assert [page for page in PAGES[1:] if f"]({page})" not in readme] == []
