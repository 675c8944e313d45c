"""Tests of `verify DIR`, which verifies a checkout without a store."""

import shutil
import subprocess

import pytest

from forgestore import NotFoundError, verify_folder

UPDATE_CHECKSUMS = "sed 's/^.\\{66\\}//' SHA256SUMS | xargs sha256sum > new && mv new SHA256SUMS"


@pytest.fixture
def verify_after_script(store, output_directory):
    store.checkout("v1", output_directory)
    shutil.rmtree(store.path)

    def run_and_verify(script):
        subprocess.run(["sh", "-ec", script], cwd=output_directory, check=True)
        result = verify_folder(output_directory)
        assert result.ok == (not result.problems)
        return {problem.path: problem.reason for problem in result.problems}

    return run_and_verify


@pytest.mark.parametrize(
    "script",
    ["true", "touch tasks/beta/*", "chmod -R go-rwx .", "mv ../out ../o; cp -RP ../o ../out"],
)
def test_verify_ignores_timestamps_copies_and_non_exec_permissions(verify_after_script, script):
    assert verify_after_script(script) == {}


@pytest.mark.parametrize(
    ("command", "path", "expected_reason"),
    [
        ("printf 'Solve BETA.\\n' >", "tasks/beta/instruction.md", "was changed"),
        (": >", "tasks/beta/task.toml", "was changed"),
        ("rm", "tasks/beta/task.toml", "is missing"),
        ("rm -r", "tasks/beta", "is missing"),
        ("rm -r", "tasks", "is missing"),
        ("rm", "tasks/alpha/link", "is missing"),
        ("rmdir", "tasks/alpha/empty", "is missing"),
        ("touch", "tasks/beta/tests/conftest.py", "is not in the task's listing"),
        ("touch", "tasks/beta/.git", "is not in the task's listing"),
        ("mkdir", "tasks/beta/.git", "is not in the task's listing"),
        ("mkdir", "tasks/beta/.forgestore", "is not in the task's listing"),
        ("mkdir", "tasks/beta/new", "is not in the task's listing"),
        ("mkdir", "tasks/delta", "is not in the manifest"),
        ("touch", "notes", "is not in the manifest"),
        ("ln -s nowhere", "tasks/beta/link", "is not in the task's listing"),
        ("mkfifo", "tasks/beta/pipe", ""),
        ("chmod +x", "tasks/beta/instruction.md", "exec bit is on"),
        ("chmod -x", "tasks/beta/tests/test.sh", "exec bit is off"),
        ("ln -sf task.toml", "tasks/alpha/link", "was changed"),
        ("ln -sf ../alpha/task.toml", "tasks/beta/task.toml", "was changed"),
        ("rm", "bench.json", "is missing"),
        ("rm", "MANIFEST.jsonl", "is missing"),
        ("rm", "SHA256SUMS", "is missing"),
        ("echo >>", "bench.json", "does not match"),
        ("echo >>", "MANIFEST.jsonl", "does not match"),
        ("echo garbage >>", "SHA256SUMS", "was changed"),
    ],
)
def test_verify_reports_one_problem_per_modified_path(
    verify_after_script, command, path, expected_reason
):
    problems = verify_after_script(f"{command} {path}")
    assert list(problems) == [path]
    assert expected_reason in problems[path]


def test_verify_reports_all_problems_at_once(verify_after_script):
    problems = verify_after_script("touch x tasks/beta/y; rm tasks/gamma/task.toml")
    assert set(problems) == {"x", "tasks/beta/y", "tasks/gamma/task.toml"}


@pytest.mark.parametrize(
    "edit_script",
    [
        "echo x > tasks/beta/instruction.md",
        "rm tasks/beta/task.toml; grep -v beta/task.toml SHA256SUMS > x; mv x SHA256SUMS",
        "rm -r tasks/beta; for f in SHA256SUMS MANIFEST.jsonl; do grep -v beta $f>x; mv x $f; done",
        "echo '[]' > bench.json",
        "echo '{' > MANIFEST.jsonl",
    ],
)
def test_verify_detects_edit_despite_updated_checksums(verify_after_script, edit_script):
    assert verify_after_script(
        f"{edit_script}; {UPDATE_CHECKSUMS}; sha256sum --quiet -c SHA256SUMS"
    )


def test_verify_rejects_directory_that_is_not_a_checkout(pool):
    with pytest.raises(NotFoundError, match="is not a checkout"):
        verify_folder(pool)
