"""Test the parsing of task.toml and the accepted package layouts."""

import os

import pytest

from tests.helpers.common import make_task
from tests.task.support import assert_rejected, assert_round_trips, create_symlinks

BASIC_CONFIG = 'version = "1.0"\n[metadata]\nlevel = "hard"\n'
VALID_CONFIGS = {
    "BOM": "\ufeff" + BASIC_CONFIG,
    "CRLF": BASIC_CONFIG.replace("\n", "\r\n"),
    "no last newline": BASIC_CONFIG.rstrip(),
    "unknown keys": f"novel = 1\n{BASIC_CONFIG}[[future.tables]]\nx = 2\n",
    "any schema": BASIC_CONFIG.replace('version = "1.0"', 'schema_version = "99-beta"'),
    "no schema": 'metadata.level = "hard"',
}
MULTI_STEP_FILES = {
    "task.toml": '[[steps]]\nname = "one"\n',
    "instruction.md": None,
    "tests/test.sh": None,
    "steps/one/instruction.md": "First.",
    "steps/one/tests/test.sh": "",
}
PACKAGE_LAYOUTS = {
    "no solution": {"solution/solve.sh": None},
    "steps": MULTI_STEP_FILES,
    "compose": {"environment/Dockerfile": None, "environment/docker-compose.yaml": "services: {}"},
    "image": {"environment/Dockerfile": None, "task.toml": 'environment.docker_image = "a"'},
    "empty task.toml": {"task.toml": ""},
}


@pytest.mark.parametrize("text", VALID_CONFIGS.values(), ids=VALID_CONFIGS)
def test_valid_config_variants_are_parsed(store, tmp_path, text):
    assert_round_trips(store, make_task(tmp_path / "task", {"task.toml": text}))
    assert store.ls()[0].metadata == {"level": "hard"}


@pytest.mark.parametrize(
    ("toml_value", "expected"),
    [
        ("2024-02-29", "2024-02-29"),
        ("2024-02-29T01:02:03Z", "2024-02-29T01:02:03+00:00"),
        ("{at = [07:30:00]}", {"at": ["07:30:00"]}),
        ("[nan, inf, -inf]", ["nan", "inf", "-inf"]),
        ("[1e300, -1, true]", [1e300, -1, True]),
        ("1" + "0" * 30, "1" + "0" * 30),
        (r"'\udc80'", r"\udc80"),
    ],
)
def test_non_json_metadata_is_stored_as_string(store, tmp_path, toml_value, expected):
    assert_round_trips(store, make_task(tmp_path / "task", metadata=f"value = {toml_value}"))
    assert store.ls()[0].metadata == {"value": expected}


@pytest.mark.parametrize("value", ["x" * 300, "line\\nline"], ids=["long", "lines"])
def test_long_metadata_is_omitted_from_catalog_but_shown(store, tmp_path, value):
    store.add(make_task(tmp_path / "task", metadata=f'fix.patch = "{value}"\nfix.size = 1'))
    (task,) = store.ls()
    assert (task.metadata, task.long_metadata) == ({"fix": {"size": 1}}, ("fix.patch",))
    assert store.show("task").metadata["fix"]["patch"] == value.replace("\\n", "\n")


def test_literal_backslash_n_is_not_long_metadata(store, tmp_path):
    store.add(make_task(tmp_path / "task", metadata=r"path = 'C:\new'"))
    assert store.ls()[0].metadata == {"path": r"C:\new"}


INVALID_CONFIGS = {
    "syntax": (b"a = 1\n\nb = = 2\n", "line 3"),
    "repeated key": (b"a = 1\na = 2\n", "line 2"),
    "truncated": (b"a = 1\nb = [1,", "line 2"),
    "Latin-1": (b'a = 1\nb = "caf\xe9"\n', "line 2"),
    "Latin-1 after a BOM": (b"\xef\xbb\xbfa = 1\n#\xe9\n", "line 2"),
    "UTF-16": ("a = 1".encode("utf-16"), "UTF-8"),
    "metadata of the wrong kind": (b"metadata = 1", "not a table"),
    "deep arrays": (b"a = " + b"[" * 5000 + b"]" * 5000, "nested"),
    "deep metadata": (b"[metadata" + b".a" * 100 + b"]", "nested"),
}


@pytest.mark.parametrize(
    ("text", "expected_message"), INVALID_CONFIGS.values(), ids=INVALID_CONFIGS
)
def test_invalid_toml_error_names_file_and_line(store, tmp_path, text, expected_message):
    task = make_task(tmp_path / "task", {"task.toml": text})
    (problem,) = assert_rejected(store, task)
    assert problem.path == str(task / "task.toml")
    assert expected_message in problem.reason


def test_oversized_config_is_rejected(store, tmp_path):
    task = make_task(tmp_path / "task")
    os.truncate(task / "task.toml", (64 << 20) + 1)
    assert "limit of 64 MiB" in assert_rejected(store, task)[0].reason


def test_linked_config_is_read_only_inside_package(store, tmp_path):
    (tmp_path / "real.toml").write_text(BASIC_CONFIG)
    files = {"task.toml": None, "real.toml": BASIC_CONFIG}
    escaping_task = create_symlinks(
        make_task(tmp_path / "outer", files), {"task.toml": "../real.toml"}
    )
    problems = assert_rejected(store, escaping_task)
    assert [problem.path for problem in problems] == [str(escaping_task / "task.toml")]
    inner_task = create_symlinks(make_task(tmp_path / "inner", files), {"task.toml": "real.toml"})
    assert_round_trips(store, inner_task)
    assert store.ls()[0].metadata == {"level": "hard"}


@pytest.mark.parametrize("files", PACKAGE_LAYOUTS.values(), ids=PACKAGE_LAYOUTS)
def test_valid_harbor_layout_is_accepted_without_notes(store, tmp_path, files):
    assert assert_round_trips(store, make_task(tmp_path / "task", files)).notes == []


@pytest.mark.parametrize("path", ["instruction.md", "environment/Dockerfile"])
def test_package_that_harbor_skips_is_stored_with_note(store, tmp_path, path):
    (note,) = assert_round_trips(store, make_task(tmp_path / "task", {path: None})).notes
    assert path.partition("/")[0] in note.reason
