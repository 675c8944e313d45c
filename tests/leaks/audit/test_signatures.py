"""Test that each form of solution yields a signature that matches copies but not the sources."""

import base64
import gzip
import json

import pytest

from tests.leaks.audit.support import (
    ADDED_LINES,
    EDITED_SOURCE,
    FIXED_SOURCE,
    GOLD_TASK,
    HIDDEN_TEST,
    LEDGER_PATH,
    ORIGINAL_SOURCE,
    PATCH,
    audit_layers,
    compile_bytecode,
    convert_to_layer,
    make_checkout_layer,
    make_diff,
    make_directory_layer,
    make_solve_script,
    summarize_audit,
)

REVERSE_PATCH = make_diff(FIXED_SOURCE, ORIGINAL_SOURCE)
SOLUTION_LINES = ADDED_LINES.splitlines()
ESCAPED_LINES = "\\n".join(SOLUTION_LINES)
EDIT_SCRIPT = f"""\
from pathlib import Path
path = Path("/app/shop/ledger.py")
source = path.read_text(encoding="utf-8")
source = source.replace("    return balance", '{ESCAPED_LINES}\\n    return balance')
path.write_text(source, encoding="utf-8")
"""
MAILBOX_PATCH = (
    f"From {'1' * 40} Mon Sep 17 00:00:00 2001\nSubject: Fix\n\n---\n{PATCH}-- \n2.39.5\n"
)


def encode_base64(data):
    return base64.b64encode(data).decode()


def make_patch_task(patch_text, script="git apply /solution/gold.patch"):
    return make_solve_script(script) | {"solution/gold.patch": patch_text}


SOLUTIONS = {
    "git": make_patch_task(
        f"diff --git a/shop/ledger.py b/shop/ledger.py\nindex 1..2 100644\n{PATCH}"
    ),
    "diff-u": make_patch_task(
        make_diff(
            ORIGINAL_SOURCE, FIXED_SOURCE, "old/shop/ledger.py\t2024", "new/shop/ledger.py\t2024"
        )
    ),
    "format-patch": make_patch_task(MAILBOX_PATCH),
    "crlf": make_patch_task(PATCH.replace("\n", "\r\n")),
    "cr": make_patch_task(PATCH.replace("\n", "\r")),
    "plain-diff": make_patch_task("15a16,19\n" + "".join(f"> {line}\n" for line in SOLUTION_LINES)),
    "apply-patch": make_solve_script(
        "apply_patch <<'EOF'\n*** Begin Patch\n*** Update File: shop/ledger.py\n@@\n"
        + "".join(f"+{line}\n" for line in SOLUTION_LINES)
        + "*** End Patch\nEOF"
    ),
    "reversed": make_patch_task(REVERSE_PATCH, "patch -R -p1 < /solution/gold.patch"),
    "reversed-joined": make_patch_task(REVERSE_PATCH, "cat /solution/gold.patch | patch -Rp1"),
    "tried-in-reverse": make_patch_task(
        PATCH, "git apply -R --check /solution/gold.patch || git apply /solution/gold.patch"
    ),
    "then-chown": make_patch_task(PATCH, "git apply /solution/gold.patch && chown -R user ."),
    "another-reversed": make_patch_task(
        PATCH, "git apply -R /tmp/a.patch\ngit apply /solution/gold.patch"
    ),
    "patch-heredoc": make_solve_script(f"git apply <<'EOF'\n{PATCH}EOF"),
    "patch-heredoc-reversed": make_solve_script(f"patch -p1 -R <<'EOF'\n{REVERSE_PATCH}EOF"),
    "patch-base64": make_solve_script(
        f"echo {encode_base64(PATCH.encode())} | base64 -d | git apply"
    ),
    "patch-gzip": make_solve_script(
        f"echo '{encode_base64(gzip.compress(PATCH.encode()))}' | base64 -d | zcat"
    ),
    "json": {"solution/instance.json": json.dumps({"patch": PATCH})},
    "json-nested": {"solution/rows.jsonl": json.dumps([{"gold": {"patch": PATCH}}]) + "\n{}\n"},
    "heredoc": make_solve_script(f"cat > /app/shop/ledger.py <<'EOF'\n{FIXED_SOURCE}EOF"),
    "heredoc-tee": make_solve_script(
        f'tee shop/ledger.py >/dev/null << "THE END"\n{FIXED_SOURCE}THE END'
    ),
    "heredoc-bare": make_solve_script(f"cat <<EOF >shop/ledger.py\n{FIXED_SOURCE}EOF"),
    "heredoc-after-shift": make_solve_script(
        f"n=$((1 << bits))\ncat > shop/ledger.py <<'E'\n{FIXED_SOURCE}E"
    ),
    "file": make_solve_script("cp /solution/ledger.py shop/")
    | {"solution/ledger.py": FIXED_SOURCE},
    "file-renamed": make_solve_script("cp /solution/good.py /app/shop/ledger.py")
    | {"solution/good.py": FIXED_SOURCE},
    "file-unnamed": make_solve_script("sh /solution/put") | {"solution/good.py": FIXED_SOURCE},
    "tree": make_solve_script("cp -r /solution/files/. .")
    | {"solution/files/shop/ledger.py": FIXED_SOURCE},
    "sed": make_solve_script(f"sed -i 's/    return balance/{ESCAPED_LINES}\\n&/' shop/ledger.py"),
    "sed-insert": make_solve_script(
        "sed -i '/return balance/i\\\n" + "\\\n".join(SOLUTION_LINES) + "' shop/ledger.py"
    ),
    "echo": make_solve_script(
        "\n".join(f"echo '{line}' >> shop/ledger.py" for line in SOLUTION_LINES)
    ),
    "printf": make_solve_script(f"printf '{ESCAPED_LINES}\\n' >> shop/ledger.py"),
    "python-c": make_solve_script('python3 -c "\n' + EDIT_SCRIPT.replace('"', '\\"') + '"'),
    "python-heredoc": make_solve_script(f"python3 - <<'PY'\n{EDIT_SCRIPT}PY"),
    "python-file": make_solve_script("python3 /solution/edit.py")
    | {"solution/edit.py": EDIT_SCRIPT},
    "steps": {
        "solution/solve.sh": None,
        "steps/one/solution/solve.sh": "#!/bin/sh\ntrue\n",
        "steps/two/solution/gold.patch": PATCH,
    },
}
parametrize_solutions = pytest.mark.parametrize("name", SOLUTIONS)


@parametrize_solutions
def test_copy_leaks_and_starting_sources_are_clean(tmp_path, name):
    task = SOLUTIONS[name]
    installed_path = "usr/lib/python3/site-packages/shop/ledger.py"
    assert summarize_audit(audit_layers(tmp_path, task=task)) == ("clean", [])
    result = audit_layers(tmp_path, {installed_path: EDITED_SOURCE}, task=task)
    assert summarize_audit(result) == ("leak", [f"/{installed_path}"])
    if name != "file-unnamed":  # the file that it replaces cannot be determined
        assert summarize_audit(audit_layers(tmp_path, task=task, WorkingDir="")) == ("clean", [])
    result = audit_layers(tmp_path, task=task, base_layer={"app/README": "empty"})
    assert summarize_audit(result) == ("clean", [])


@parametrize_solutions
def test_installed_original_is_clean_and_solved_source_is_not(tmp_path, name):
    installed_files = {
        "opt/venv/site-packages/shop/ledger.py": ORIGINAL_SOURCE,
        "opt/ledger.pyc": compile_bytecode(ORIGINAL_SOURCE),
    }
    task = SOLUTIONS[name]
    base_layer = make_checkout_layer(tmp_path, {LEDGER_PATH: ORIGINAL_SOURCE})
    result = audit_layers(tmp_path, installed_files, task=task, base_layer=base_layer)
    assert summarize_audit(result) == ("clean", [])
    result = audit_layers(tmp_path, {LEDGER_PATH: FIXED_SOURCE}, task=task, base_layer=base_layer)
    assert result.verdict != "clean"


@pytest.mark.parametrize("name", ["git", "heredoc", "file", "file-renamed"])
@pytest.mark.parametrize("text", [FIXED_SOURCE, EDITED_SOURCE], ids=["exact", "edited"])
@pytest.mark.parametrize("git_state", ["none", "untracked", "tracked"])
def test_leaked_copy_does_not_exclude_its_own_lines(tmp_path, name, text, git_state):
    copy_paths = ["venv/lib/shop/ledger.py", "build/lib/shop/ledger.py", "shop/ledger.py.orig"]
    copies = {f"app/{path}": text for path in [*copy_paths, "backup/ledger.py"]}
    files = {LEDGER_PATH: ORIGINAL_SOURCE} | (copies if git_state == "tracked" else {})
    base_layer = files if git_state == "none" else make_checkout_layer(tmp_path, files)
    result = audit_layers(tmp_path, copies, task=SOLUTIONS[name], base_layer=base_layer)
    verdict, paths = summarize_audit(result)
    assert (verdict, set(paths) - {"/app/.git"}) == ("leak", {f"/{path}" for path in copies})


@pytest.mark.parametrize("name", ["git", "heredoc", "file", "python-heredoc"])
@pytest.mark.parametrize("location", ["head", "ancestor", "moved", "unrelated"])
def test_solution_is_found_in_any_repository(tmp_path, name, location):
    commits = [
        {LEDGER_PATH: FIXED_SOURCE},
        *[{LEDGER_PATH: ORIGINAL_SOURCE}] * (location == "ancestor"),
    ]
    if location == "unrelated":
        layer = make_checkout_layer(
            tmp_path, {"notes": EDITED_SOURCE}, {"notes": "gone"}, prefix="opt/tool"
        )
    else:
        layer = make_checkout_layer(tmp_path, *commits)
    if location == "moved":
        (tmp_path / "root/app/.git").rename(tmp_path / "root/.sealed")
        layer = make_directory_layer(tmp_path / "root")
    path = {"unrelated": "/opt/tool/.git", "moved": "/.sealed"}.get(location, "/app/.git")
    result = audit_layers(
        tmp_path, {LEDGER_PATH: ORIGINAL_SOURCE}, task=SOLUTIONS[name], base_layer=layer
    )
    leak_paths = {finding.path for finding in result.findings if finding.verdict == "leak"}
    assert (result.verdict, leak_paths) == ("leak", {path})


@pytest.mark.parametrize(
    "after",
    [
        FIXED_SOURCE,
        ORIGINAL_SOURCE + ADDED_LINES,
        ADDED_LINES + ORIGINAL_SOURCE,
        ORIGINAL_SOURCE.replace("* 100", "* 10"),
    ],
)
def test_already_applied_patch_leaks(tmp_path, after):
    task = make_patch_task(make_diff(ORIGINAL_SOURCE, after))
    result = audit_layers(tmp_path, task=task, base_layer={LEDGER_PATH: after})
    assert summarize_audit(result) == ("leak", [f"/{LEDGER_PATH}"])
    assert audit_layers(tmp_path, task=task).findings == []


def test_patched_file_with_later_edits_leaks(tmp_path):
    base_layer = make_checkout_layer(
        tmp_path, {LEDGER_PATH: FIXED_SOURCE.replace("return balance", "return int(balance)")}
    )
    result = audit_layers(tmp_path, base_layer=base_layer)
    assert summarize_audit(result) == ("leak", ["/app/.git", f"/{LEDGER_PATH}"])


def test_patch_can_target_installed_package(tmp_path):
    base_layer = {"usr/lib/site-packages/shop/ledger.py": ORIGINAL_SOURCE}
    task = make_patch_task(make_diff(ORIGINAL_SOURCE, ORIGINAL_SOURCE.replace("* 100", "* 10")))
    copy = {"tmp/a": ORIGINAL_SOURCE.replace("* 100", "* 10")}
    result = audit_layers(tmp_path, copy, task=task, base_layer=base_layer)
    assert summarize_audit(result) == ("leak", ["/tmp/a"])


def test_files_unchanged_by_solution_do_not_leak(tmp_path):
    unchanged_source = HIDDEN_TEST.replace("test_", "check_")
    base_layer = {LEDGER_PATH: ORIGINAL_SOURCE, "app/shop/other.py": unchanged_source}
    for index, task in enumerate([SOLUTIONS["tree"], GOLD_TASK]):
        (directory := tmp_path / str(index)).mkdir()
        task = task | {"solution/files/shop/other.py": unchanged_source}
        result = audit_layers(directory, task=task, base_layer=base_layer)
        assert summarize_audit(result) == ("clean", [])


def test_copy_of_one_of_several_solution_files_leaks(tmp_path):
    task = SOLUTIONS["tree"] | {"solution/files/shop/new.py": HIDDEN_TEST}
    result = audit_layers(tmp_path, {"app/old/ledger.py": FIXED_SOURCE}, task=task)
    assert summarize_audit(result) == ("leak", ["/app/old/ledger.py"])


INSUFFICIENT_SOLUTIONS = {
    "none": {"solution/solve.sh": None},
    "comment": make_solve_script("# left to the reader"),
    "one-line": make_patch_task(
        make_diff(ORIGINAL_SOURCE, ORIGINAL_SOURCE.replace("* 100", "* 10"))
    ),
    "deletion": make_patch_task(REVERSE_PATCH),
    "truncated": make_patch_task(PATCH[: PATCH.index("+    refunds")]),
    "imports": make_patch_task(
        make_diff(
            ORIGINAL_SOURCE,
            "import collections.abc\nfrom itertools import chain\n" + ORIGINAL_SOURCE,
        )
    ),
    "short-seds": make_solve_script(
        "\n".join(f"sed -i 's/{index} + a/{index} - a/' shop/ledger.py" for index in range(4))
    ),
    "short-edit": make_solve_script(
        f"python3 - <<'PY'\n{EDIT_SCRIPT.replace(ESCAPED_LINES, '    pass')}PY"
    ),
    "fetched": make_solve_script(
        "git fetch origin the-branch-with-the-fix\ngit checkout FETCH_HEAD -- shop"
    ),
    "tests-only": {"tests/test_refunds.py": HIDDEN_TEST},
}


@pytest.mark.parametrize("name", INSUFFICIENT_SOLUTIONS)
def test_solution_without_usable_signature_is_unproven(tmp_path, name):
    base_layer = {LEDGER_PATH: FIXED_SOURCE if name == "deletion" else ORIGINAL_SOURCE}
    result = audit_layers(tmp_path, task=INSUFFICIENT_SOLUTIONS[name], base_layer=base_layer)
    assert summarize_audit(result) == ("unproven", [])


@pytest.mark.parametrize(
    "tests",
    [
        {"tests/hidden/test_refunds.py": HIDDEN_TEST},
        {"tests/test.sh": f"#!/bin/sh\ncat > test_refunds.py <<'EOF'\n{HIDDEN_TEST}EOF\npytest\n"},
        {
            "tests/config.json": json.dumps(
                {"test_patch": make_diff("", HIDDEN_TEST, "/dev/null", "b/t.py")}
            )
        },
    ],
)
def test_withheld_tests_leak(tmp_path, tests):
    assert summarize_audit(audit_layers(tmp_path, task=GOLD_TASK | tests)) == ("clean", [])
    archived_tests = {"opt/tests.tar": convert_to_layer({"a.py": HIDDEN_TEST})}
    result = audit_layers(tmp_path, archived_tests, task=GOLD_TASK | tests)
    assert summarize_audit(result) == ("leak", ["/opt/tests.tar"])


def test_visible_tests_and_inputs_do_not_leak(tmp_path):
    rows = "".join(f"2024-01-{day:02d},a customer of the shop,{day * 37}\n" for day in range(1, 9))
    runner = "#!/bin/sh\n# Run the visible tests.\npython -m pytest tests --maxfail=1 --quiet\n"
    task = GOLD_TASK | {"tests/test_a.py": HIDDEN_TEST, "tests/run.sh": runner}
    task |= {"tests/sales.csv": rows, "environment/sales.csv": rows}
    image = {"app/tests/test_a.py": HIDDEN_TEST, "app/run.sh": runner, "data/sales.csv": rows}
    assert summarize_audit(audit_layers(tmp_path, image, task=task)) == ("clean", [])


def test_only_new_lines_of_visible_test_are_withheld(tmp_path):
    visible_test = HIDDEN_TEST.replace("settle", "total").replace("efund", "eturn")
    task = GOLD_TASK | {"tests/test_a.py": visible_test + HIDDEN_TEST}
    base_layer = {LEDGER_PATH: ORIGINAL_SOURCE}
    base_layer |= {"app/tests/test_a.py": visible_test, "opt/test_a.py": visible_test}
    result = audit_layers(tmp_path, task=task, base_layer=base_layer)
    assert summarize_audit(result) == ("clean", [])
    result = audit_layers(tmp_path, {"opt/b": HIDDEN_TEST}, task=task, base_layer=base_layer)
    assert summarize_audit(result) == ("leak", ["/opt/b"])


@pytest.mark.parametrize("directory", [".github", "build"])
def test_file_replaced_by_solution_is_source_in_any_directory(tmp_path, directory):
    task = {f"solution/files/{directory}/ledger.py": FIXED_SOURCE}
    base_layer = {f"app/{directory}/ledger.py": ORIGINAL_SOURCE}
    result = audit_layers(tmp_path, task=task, base_layer=base_layer)
    assert summarize_audit(result) == ("clean", [])
    result = audit_layers(tmp_path, {"opt/a": EDITED_SOURCE}, task=task, base_layer=base_layer)
    assert summarize_audit(result) == ("leak", ["/opt/a"])
