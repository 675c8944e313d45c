"""Test that a seal is refused if and only if it would break the task."""

import json
import shutil
import subprocess
import sys

import pytest

from forgestore import ForgestoreError, seal_target
from tests.helpers.common import make_task
from tests.leaks.seal.repository_builder import REFLOG_OPTION, run_git, write_file

TEST_PATH = "tests/test.sh"
SOLVE_PATH = "solution/solve.sh"
CONFIG_PATH = "tests/config.json"
INSTANCE_JSON = json.dumps(
    {
        "base_commit": "BASE_ID",
        "fix_commit": "FIX_ID",
        "problem_statement": "I ran git bisect, and then\ngit checkout FIX_ID\ngit stash pop",
        "description": "git stash pop fails.\n\nIt should not.",
    }
)
SWE_BENCH_SCRIPT = """#!/bin/bash
set -uxo pipefail
source /opt/miniconda3/bin/activate
git config --global --add safe.directory /repo
git status
git show
git -c core.fileMode=false diff BASE_ID
git checkout BASE_ID tests/test_calc.py next
git apply -v - <<'EOF_114329324912'
diff --git a/README b/README
index 1234567..FIX_ID 100644
@@ -1,2 +1,3 @@
 git checkout next
+git stash pop

 git checkout FIX_ID
EOF_114329324912
pytest -rA tests/test_calc.py
"""
SWE_BENCH_PRO_CONFIG = json.dumps(
    {"before_repo_set_cmd": "git clean -fd \ngit checkout FIX_ID -- tests"}
)

BROKEN_TASKS = {
    "a fix commit": {TEST_PATH: "cd /repo && git checkout FIX_ID -- tests"},
    "a short id": {TEST_PATH: "git -C /repo --no-pager show FIX_SHORT:tests/a.py > a.py"},
    "continued, with CRLF": {TEST_PATH: "git checkout \\\r\n  FIX_ID -- tests || true\r\n"},
    "a setting with a space": {TEST_PATH: 'git -c user.name="A B" cherry-pick FIX_ID'},
    "a script with a payload": {TEST_PATH: "#!/bin/sh\ngit checkout FIX_ID\nexit\n\0\1"},
    "a variable": {TEST_PATH: 'FIX=FIX_ID\ngit checkout "$FIX" -- tests'},
    "a default": {TEST_PATH: 'FIX="${FIX:-FIX_ID}"\ngit checkout "${FIX}" -- tests'},
    "a sourced variable": {
        TEST_PATH: ". /tests/a.env; git checkout $F -- x",
        "tests/a.env": "F=FIX_ID",
    },
    "an argument": {TEST_PATH: "take() { git checkout $1 -- tests; }\ntake FIX_ID"},
    "a file": {TEST_PATH: 'git checkout "$(cat /tests/fix)" -- tests', "tests/fix": "FIX_ID\n"},
    "a key": {
        TEST_PATH: "C=$(jq -r .fix_commit /tests/config.json)\ngit checkout $C",
        CONFIG_PATH: INSTANCE_JSON,
    },
    "a key in place": {
        TEST_PATH: "git checkout $(cat c.json | jq -r .fix_commit) -- x",
        CONFIG_PATH: INSTANCE_JSON,
    },
    "a key read by Python": {
        TEST_PATH: """git checkout $(python3 -c "print(load(f)['fix_commit'])") -- tests""",
        CONFIG_PATH: INSTANCE_JSON,
    },
    "a command in JSON": {CONFIG_PATH: SWE_BENCH_PRO_CONFIG},
    "a list in Python": {"tests/a.py": 'run([\n "git",\n "-C", repo,\n "checkout", "FIX_ID"])'},
    "a name in Python": {"tests/a.py": 'FIX = "FIX_ID"\nrun(["git", "checkout", FIX, "--"])'},
    "a key in Python": {
        "tests/a.py": "run(f\"git show {c['fix_commit']}\")",
        CONFIG_PATH: INSTANCE_JSON,
    },
    "a branch": {SOLVE_PATH: "git merge next"},
    "a branch in a variable": {SOLVE_PATH: "B=next\ngit checkout -b work $B"},
    "a branch after submodules": {
        SOLVE_PATH: "git submodule init\nnpm init\ngit checkout next -- src"
    },
    "a stash": {SOLVE_PATH: "git stash pop"},
    "a stash that was listed": {SOLVE_PATH: "git stash list\ngit stash apply stash@{0}"},
    "the reflog": {SOLVE_PATH: "git reset --hard $(git reflog | awk 'NR==2 {print $1}')"},
    "an entry of the reflog": {SOLVE_PATH: "git status\ngit reset --hard HEAD@{1}"},
    "a lost commit": {SOLVE_PATH: "git fsck --lost-found"},
    "a deleted path": {SOLVE_PATH: "cp /srv/mirror/config ."},
}
UNAFFECTED_TASKS = {
    "SWE-bench": {TEST_PATH: SWE_BENCH_SCRIPT, CONFIG_PATH: INSTANCE_JSON},
    "the base by its key": {
        TEST_PATH: "B=$(jq -r .base_commit config.json)\ngit diff $B",
        CONFIG_PATH: INSTANCE_JSON,
    },
    "a base that the image names": {
        TEST_PATH: "B=$(cat /var/base)\ngit diff $B..HEAD",
        CONFIG_PATH: INSTANCE_JSON,
    },
    "a word that some test also uses": {
        TEST_PATH: "B=$(cat /var/base | tr -d x)\ngit diff $B",
        "tests/test_a.py": 'base = "FIX_ID"\nx = "FIX_ID"',
    },
    "files in a variable": {TEST_PATH: "git checkout HEAD $FILES", CONFIG_PATH: INSTANCE_JSON},
    "comments and messages": {
        TEST_PATH: '# git merge next\necho "try git stash pop"\ngit tag -m next a'
    },
    "its own stash": {TEST_PATH: "git stash\npytest\ngit stash pop"},
    "its own branch": {SOLVE_PATH: "git checkout -B next\ngit checkout main\ngit merge next"},
    "its own repository": {TEST_PATH: "git init /tmp/x; cd /tmp/x; git checkout next"},
    "cleanup": {TEST_PATH: "git stash pop 2>/dev/null || true\nrm -rf /srv/mirror"},
    "a check for leftover history": {TEST_PATH: "git log --all; git fsck"},
    "retained refs": {TEST_PATH: "git diff v1.0 main HEAD~1; git log -n 1000000"},
}


@pytest.fixture(scope="module")
def target_tar(project, tmp_path_factory):
    """A tar with a branch, a stash, a reflog and a mirror, all of which sealing removes."""
    root = shutil.copytree(project.root, tmp_path_factory.mktemp("box") / "root")
    write_file(root / "repo/README", "changed")
    run_git(root / "repo", f"{REFLOG_OPTION} stash -q")
    run_git(root / "repo", "clone -q --mirror . ../srv/mirror")
    return shutil.make_archive(root, "tar", root)


@pytest.fixture
def find_seal_problems(project, target_tar, tmp_path):
    def seal_with_task(files, mode="history"):
        ids = {"FIX_ID": project.fix, "FIX_SHORT": project.fix[:9], "BASE_ID": project.base}
        for placeholder, object_id in ids.items():
            files = {path: text.replace(placeholder, object_id) for path, text in files.items()}
        try:
            seal_target(
                target_tar, mode=mode, task=make_task(tmp_path / "t", files), output=tmp_path / "o"
            )
        except ForgestoreError as error:
            assert "[metadata.forgestore]" in error.hint and not (tmp_path / "o").exists()
            return list(map(str, error.problems))
        (tmp_path / "o").unlink()
        return []

    return seal_with_task


@pytest.mark.parametrize("name", BROKEN_TASKS)
def test_task_that_needs_dropped_data_is_refused(find_seal_problems, name):
    assert find_seal_problems(BROKEN_TASKS[name])


@pytest.mark.parametrize("name", UNAFFECTED_TASKS)
def test_unaffected_task_is_accepted(find_seal_problems, name):
    assert find_seal_problems(UNAFFECTED_TASKS[name]) == []


def test_refusal_names_line_and_task_can_opt_out(find_seal_problems, project):
    files = {TEST_PATH: "#!/bin/sh\ngit checkout FIX_ID -- tests\n"}
    assert find_seal_problems(files) == [
        f"t/{TEST_PATH}:2: needs the object {project.fix}, which sealing removes"
    ]
    assert find_seal_problems(files | {"task.toml": '[metadata.forgestore]\nseal = "off"\n'}) == []


@pytest.mark.parametrize(
    ("files", "refusing_modes"),
    [
        ({TEST_PATH: "git diff HEAD~1"}, ["squash", "remove"]),
        ({SOLVE_PATH: "git revert --no-edit HEAD"}, ["squash", "remove"]),
        ({TEST_PATH: "git checkout BASE_ID -- tests"}, ["squash", "remove"]),
        ({TEST_PATH: "git commit -am x; git diff HEAD^"}, ["remove"]),
        ({SOLVE_PATH: "git commit -am x", TEST_PATH: "git diff HEAD~1"}, ["remove"]),
        ({TEST_PATH: "git diff ~/repo/a HEAD^{tree}"}, ["remove"]),
        ({TEST_PATH: "changed=$(/usr/bin/git status -s)"}, ["remove"]),
        ({SOLVE_PATH: "git apply a.diff; git diff --no-index a b; rm -rf /repo/.git"}, []),
    ],
)
def test_stricter_modes_refuse_more_tasks(find_seal_problems, files, refusing_modes):
    modes = ("history", "squash", "remove")
    assert [mode for mode in modes if find_seal_problems(files, mode)] == refusing_modes


def test_pathological_scripts_are_parsed_quickly():
    program = """
from forgestore.leaks.seal.git_usage import find_references
for part in "git,", "--a ", "-C a ", "git diff $(", "a=", "a", "/a", "echo '", ",\\n", "a: b ", " ":
    script = f"git diff $X\\ngit {part * (200_000 // len(part))}!"
    find_references([("tests/a.sh", script.encode())])
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
