"""Tests that need a real process: terminals, pipes, shell completion and imports."""

import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.helpers.common import PROJECT_ROOT, build_command_line, make_task, run_cli

PATH_ENVIRONMENT = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def run_in_terminal(*arguments, stream):
    """Run a command with `stream` attached to a pseudo-terminal, and return the stream's data."""
    master_fd, slave_fd = pty.openpty()
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, stream: slave_fd}
    with subprocess.Popen(build_command_line(*arguments), **streams) as process:
        os.close(slave_fd)
        output = b""
        # Linux reports pty EOF as EIO.
        with suppress(OSError), open(master_fd, "rb", 0) as terminal:
            while chunk := terminal.read(4096):
                output += chunk
    assert process.returncode == 0
    return output


def test_progress_bar_is_drawn_and_erased_only_on_terminal(pool):
    output = run_in_terminal("check", pool, stream="stderr")
    assert b"[....." in output
    assert output.endswith(b"\r\x1b[K")
    assert run_cli("check", pool).stderr == ""


def test_patch_output_escapes_terminal_control_sequences(store, tmp_path):
    revisions = [
        store.add(make_task(tmp_path / "t", {"f": data})).revision
        for data in ("old\n", "\x1b]0;title\x07\n")
    ]
    output = run_in_terminal("--store", store.path, "diff", *revisions, "--patch", stream="stdout")
    assert b"+\\x1b]0;title\\x07" in output


@pytest.mark.parametrize("command", ["ls", "cat alpha task.toml"])
def test_closed_pipe_produces_no_error_output(populated_store, command):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    with open(write_fd, "wb") as pipe:
        result = subprocess.run(
            build_command_line(*command.split()), stdout=pipe, stderr=subprocess.PIPE
        )
    assert result.stderr == b""


@pytest.mark.parametrize(
    ("words", "expected_completions"),
    [
        ("che", ["check", "checkout"]),
        ("checkout v", ["v1", "v2"]),
        ("show a", ["alpha"]),
        ("restore g", ["gamma"]),
        ("push o", ["origin"]),
        ("--store nowhere show a", []),
    ],
)
def test_bash_completion_offers_names_from_store(cli, populated_store, words, expected_completions):
    script = cli("completion", "bash").stdout + (
        f"COMP_WORDS=(forgestore {words}); COMP_CWORD={len(words.split())}\n"
        '_forgestore_completion forgestore; unset IFS; echo "${COMPREPLY[@]}"'
    )
    result = subprocess.run(
        ["bash", "-c", script], capture_output=True, text=True, env=os.environ | PATH_ENVIRONMENT
    )
    assert (result.stdout.split(), result.stderr) == (expected_completions, "")


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_completion_prints_script_for_zsh_and_fish(cli, shell):
    assert f"_FORGESTORE_COMPLETE={shell}_complete" in cli("completion", shell).stdout


def list_imported_modules(*arguments):
    result = run_cli(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_ls_imports_no_workflow_modules(store):
    imported_modules = list_imported_modules("--store", store.path, "ls")
    workflow_modules = {"forgestore.remote"} | {
        f"forgestore.operations.{name}" for name in ("ingest", "checkout", "maintenance", "sync")
    }
    assert "forgestore.catalog" in imported_modules
    assert not imported_modules & workflow_modules


def test_help_imports_no_slow_dependencies():
    imported_modules = list_imported_modules("--help")
    slow_modules = {"dulwich", "msgspec", "zstandard", "tomlkit", "pathspec", "multiprocessing"}
    assert "click" in imported_modules
    assert not imported_modules & slow_modules


def test_demo_script_succeeds(tmp_path):
    command = ["sh", PROJECT_ROOT / "docs" / "examples" / "demo.sh", tmp_path / "demo"]
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | PATH_ENVIRONMENT
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.endswith("The checkout equals its source.\n")
