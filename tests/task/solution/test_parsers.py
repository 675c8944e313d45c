"""Test that patches are parsed as in git, and that no input crashes or stalls a parser."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forgestore.fs.layered import LayeredFileSystem
from forgestore.leaks.audit import signature
from forgestore.leaks.audit.agent_view import AgentView
from forgestore.leaks.audit.decoders import EmbeddedDataDecoder
from forgestore.storage.content.writer import HashingSink
from forgestore.task.scanner import DirectoryScan
from forgestore.task.solution import patch
from forgestore.task.solution.fragments import extract_fragments
from forgestore.task.tree import TaskTree
from tests.helpers.common import make_task
from tests.leaks.seal.repository_builder import run_git_raw

UNUSUAL_LINES = [
    b"",
    b" ",
    b"-- a/x",
    b"++ b/x",
    b"@@ -1 +1 @@",
    b"\\ No newline",
    b"\xff",
    b"a\rb",
]
LINES = st.lists(
    st.sampled_from(UNUSUAL_LINES) | st.integers(0, 30).map(b"line %d".__mod__), max_size=25
)
TOKENS = [
    *(b"'", b'"', b"\\", b'\\"', b"\n", b" ", b"{", b"/*", b"#", b"'''", b"a", b"/", b"s/", b"1"),
    *(b"echo ", b"sed ", b"patch ", b"python -c ", b"python ", b"cp ", b"<<E ", b"\nE\n", b"tee "),
    *(b"--- a/x.py\n+++ b/x.py\n@@ -1 +1 @@\n", b"-old line\n", b"+new\n", b"@@\n", b"\\n+++ "),
    *(b"A" * 59 + b" ", b"A" * 61 + b"\n", b"\xff", b"'\\'\"", b".write('a.py')", b"def "),
]
DECODER = EmbeddedDataDecoder()


@pytest.fixture(scope="module")
def shared_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("reading")


@given(LINES, st.data(), st.sampled_from([b"\n", b"\r\n"]), st.booleans(), st.booleans())
def test_git_diff_applies_in_both_directions(
    shared_directory, lines, data, newline, has_final_newline_before, has_final_newline_after
):
    edited_lines = list(lines)
    for _ in range(data.draw(st.integers(1, 3))):
        edit_index = data.draw(st.integers(0, len(edited_lines)))
        edited_lines[edit_index : edit_index + data.draw(st.integers(0, 2))] = data.draw(LINES)[:3]
    before = newline.join(lines) + newline * has_final_newline_before
    after = newline.join(edited_lines) + newline * has_final_newline_after
    (shared_directory / "old").write_bytes(before)
    (shared_directory / "new").write_bytes(after)
    text = run_git_raw(shared_directory, "diff", "--no-index", "old", "new", check=False)
    # The line ending is detected from the file, so the file must contain one.
    if before != after and (newline == b"\n" or (newline in before and newline in after)):
        [diff] = patch.parse_diffs(text.removeprefix(b"failed: "))
        assert patch.apply_hunks(diff.hunks, before) == after
        assert patch.apply_hunks(diff.to_reversed().hunks, after) == before


def test_ambiguous_hunk_applies_at_its_declared_line():
    [diff] = patch.parse_diffs(b"--- a\n+++ a\n@@ -3,2 +3,2 @@\n a\n-b\n+c\n")
    assert patch.apply_hunks(diff.hunks, b"a\nb\na\nb\n") == b"a\nb\na\nc\n"
    assert patch.apply_hunks(diff.hunks, b"a\nb\n") == b"a\nc\n"


@pytest.mark.parametrize("name", ["plain", "a b", "é.py", 'q"uote', "tab\t"])
def test_quoted_path_is_parsed_like_git(tmp_path, name):
    (tmp_path / name).write_text("new\n")
    text = run_git_raw(tmp_path, "diff", "--no-index", "/dev/null", name, check=False)
    assert [(diff.path, diff.creates_file) for diff in patch.parse_diffs(text)] == [(name, True)]


def run_parsers(directory, text):
    names = ("solve.sh", "gold.patch", "a.py", "a.json")
    scan = DirectoryScan(
        bytes(make_task(directory, {f"solution/{name}": text for name in names})), []
    )
    signature.build_signature(
        extract_fragments(TaskTree(scan.read_files(HashingSink()), scan.reread_file)),
        AgentView(LayeredFileSystem([]), "/", "/"),
    )
    list(DECODER.decode_chunk(text))


@given(st.lists(st.sampled_from(TOKENS) | st.binary(max_size=3), max_size=40))
def test_arbitrary_text_raises_no_error(shared_directory, tokens):
    run_parsers(shared_directory / "task", b"".join(tokens))


@pytest.mark.parametrize("token", TOKENS)
def test_repetitive_text_is_not_parsed_in_quadratic_time(tmp_path, token):
    start_time = time.process_time()
    for prefix, suffix in (b"", b""), (b'sed "', b'"\nE\n'), (b'{"\\n+++ .write("a.py"', b""):
        run_parsers(tmp_path, prefix + token * (60_000 // len(token)) + suffix)
    assert time.process_time() - start_time < 5
