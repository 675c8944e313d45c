"""Tests for `overlap` and `pin --exclude`."""

import base64
import hashlib
import json
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forgestore import ForgestoreError, Store, UsageError
from forgestore.operations.query.overlap import commits, solutions
from forgestore.operations.query.overlap.match import find_overlap
from forgestore.storage.content.reader import ContentReader
from tests.helpers.common import make_task, run_cli

SHA, OTHER_SHA = (hashlib.sha1(word).hexdigest() for word in (b"one", b"other"))
CODE = "def mean(values):\n    return sum(values) / max(len(values), 1)\n"
LONG_ADDITION = "".join(
    f"+    total = total + weights[{index}] * values[{index}]\n" for index in range(4)
)
APPLY_SCRIPT = "#!/bin/sh\nset -e\ncd /app\ngit apply /solution/gold.patch\n"
PROSE = "This is a placeholder for the harness. It stands for any explanation at all.\n"


def make_patch(
    added_lines="+    return a + b\n", path="calc.py", start_line=1, context=" def add(a, b):\n"
):
    context_count = context.count("\n")
    header = f"diff --git a/{path} b/{path}\nindex {start_line}abc..{start_line}def 100644\n"
    new_count = context_count + added_lines.count("\n")
    return (
        f"{header}--- a/{path}\n+++ b/{path}\n"
        f"@@ -{start_line},{context_count + 1} +{start_line},{new_count} @@\n"
        f"{context}-    return a - b\n{added_lines}"
    )


def make_patch_solution(text):
    return {"solution/solve.sh": APPLY_SCRIPT, "solution/gold.patch": text}


def make_script_solution(script, **files):
    solution_files = {f"solution/{name.replace('_', '.')}": text for name, text in files.items()}
    return {"solution/solve.sh": f"#!/bin/bash\n{script}\n", **solution_files}


def make_heredoc(path, text):
    return f"cat > {path} <<'EOF'\n{text}EOF\n"


def make_metadata_file(text):
    return {"task.toml": f"[metadata]\n{text}\n"}


def make_dockerfile(*lines):
    return {"environment/Dockerfile": "\n".join(["FROM scratch", *lines, ""])}


def make_instance_file(**fields):
    return {"tests/config.json": json.dumps(fields)}


def get_overlap_kinds(store, first_ref, second_ref):
    return {
        shared_task.task_id: [match.by for match in shared_task.matches]
        for shared_task in store.overlap(first_ref, second_ref)
    }


SAME_SOLUTION = {
    "identical patch": (make_patch_solution(make_patch()), make_patch_solution(make_patch())),
    "another name": (
        make_patch_solution(make_patch()),
        make_script_solution("patch -p1 < /solution/fix.diff", fix_diff=make_patch()),
    ),
    "BOM and CRLF": (
        make_patch_solution(make_patch()),
        make_patch_solution("\ufeff" + make_patch().replace("\n", "\r\n")),
    ),
    "other offsets": (
        make_patch_solution(make_patch()),
        make_patch_solution(make_patch(start_line=70, context=" # sums\n def add(x):\n")),
    ),
    "a heredoc": (
        make_patch_solution(make_patch()),
        make_script_solution(f"git apply <<'EOF'\n{make_patch()}EOF\ngo vet ./..."),
    ),
    "base64": (
        make_patch_solution(make_patch()),
        make_script_solution(f"echo {base64.b64encode(make_patch().encode()).decode()} | sh"),
    ),
    "with a changelog": (
        make_patch_solution(make_patch()),
        make_patch_solution(make_patch() + make_patch(LONG_ADDITION, "CHANGELOG.md")),
    ),
    "in a row of SWE-bench": (
        make_patch_solution(make_patch()),
        make_instance_file(patch=make_patch()) | {"solution/solve.sh": None},
    ),
    "only a lock file": (
        make_patch_solution(make_patch(path="go.mod")),
        make_patch_solution(make_patch(path="go.mod", start_line=9)),
    ),
    "a file": (
        make_script_solution("cp a.py /app", a_py=CODE),
        make_script_solution("python3 b.py", b_py=CODE),
    ),
    "a file in a heredoc": (
        make_script_solution("cp a.py /app", a_py=CODE),
        make_script_solution(make_heredoc("/app/a.py", CODE)),
    ),
    "a binary": (
        make_script_solution("", a_bin="\0" * 99),
        make_script_solution("", b_bin="\0" * 99),
    ),
    "an edit": (
        make_script_solution("sed -i 's/-/+/' a.py"),
        make_script_solution("set -e\n# fix\nsed -i 's/-/+/' a.py"),
    ),
    "commands": 2 * (make_script_solution("git checkout -b found HEAD@{4} && git rebase master"),),
    "short solution, same instruction": tuple(
        make_script_solution("echo 7 > /app/out") | {"instruction.md": "3 + 4?", "tests/a": variant}
        for variant in "ab"
    ),
}
SAME_COMMIT = {
    "abbreviated": (
        make_metadata_file(f"base_commit = '{SHA}'"),
        make_metadata_file(f"a.fixSha = '{SHA[:7].upper()}'"),
    ),
    "a long list": (
        make_metadata_file(f"commits = {[SHA] + 9 * [OTHER_SHA]}"),
        make_instance_file(base_commit=SHA),
    ),
    "a URL": (
        make_metadata_file(f"source = 'https://x.test/a/b/commit/{SHA}'"),
        make_metadata_file(f"repo = 'a@{SHA}'"),
    ),
    "a Dockerfile": (
        make_dockerfile(f"RUN git clone $URL . && \\\r\n  git reset --hard {SHA[:12]}"),
        make_dockerfile(f"ARG AT={SHA}", 'RUN git -C /app checkout "${AT}"'),
    ),
}
NO_OVERLAP = {
    "only a wrapper": 2
    * ({"solution/solve.sh": APPLY_SCRIPT + "python -m pytest -q tests/unit tests/slow"},),
    "no solution": 2 * ({"solution/solve.sh": None},),
    "empty files": 2 * (make_script_solution("", gold_patch="", a_py="\n"),),
    "a stub": 2
    * (make_script_solution('echo "None yet; a model judges whatever the agent has written" >&2'),),
    "a trivial answer": 2 * (make_script_solution("echo done > /app/out"),),
    "a placeholder": 2 * (make_script_solution(make_heredoc("/app/explanation.txt", PROSE)),),
    "a readme": 2 * (make_script_solution("", README_md=CODE),),
    "other patches": (
        make_patch_solution(make_patch()),
        make_patch_solution(make_patch("+    return b + a\n")),
    ),
    "a small change to other files": (
        make_patch_solution(make_patch()),
        make_patch_solution(make_patch(path="other.py")),
    ),
    "one helper": tuple(
        make_script_solution(f"python3 lib.py {variant}", lib_py=CODE) for variant in "12"
    ),
    "one template": tuple(
        make_script_solution(f"N={variant}\nseq $N | sort -r | head -n 3 > /app/top.txt")
        for variant in "89"
    ),
    "one changelog": tuple(
        make_patch_solution(make_patch(path=variant) + make_patch(LONG_ADDITION, "docs/news.txt"))
        for variant in "ab"
    ),
    "common prefix": (
        make_metadata_file(f"commit = '{SHA}'"),
        make_metadata_file(f"commit = '{SHA[:9]}{OTHER_SHA[9:]}'"),
    ),
    "one generator": 2
    * (make_metadata_file(f"generator.commit = '{SHA}'\nseed = '{SHA}'\nrev = '20260101'"),),
    "one set-up": 2 * (make_instance_file(environment_setup_commit=SHA),),
    "one dependency": tuple(
        make_dockerfile(
            f"# git checkout {SHA}", f"RUN git checkout {variant} && cd dep && git checkout {SHA}"
        )
        for variant in (OTHER_SHA, OTHER_SHA[::-1])
    ),
    "other JSON": 2 * ({"tests/config.json": "[" * 5000},),
}
CASES = {
    **{name: (*pair, ["solution"]) for name, pair in SAME_SOLUTION.items()},
    **{name: (*pair, ["commit"]) for name, pair in SAME_COMMIT.items()},
    **{name: (*pair, []) for name, pair in NO_OVERLAP.items()},
    "a larger patch": (
        make_patch_solution(make_patch(LONG_ADDITION)),
        make_patch_solution(make_patch(LONG_ADDITION) + make_patch(2 * LONG_ADDITION, "b.py")),
        ["patch"],
    ),
}


@pytest.fixture(scope="module")
def case_store(tmp_path_factory):
    """A store with two tasks for each entry of `CASES`."""
    directory = tmp_path_factory.mktemp("cases")
    store = Store.init(directory / "store")
    for case, (first_files, second_files, _) in CASES.items():
        make_task(directory / "pool" / f"{case} 1", first_files)
        make_task(directory / "pool" / f"{case} 2", second_files)
    store.add(directory / "pool")
    return store


@pytest.mark.parametrize("case", CASES)
def test_overlap_kinds_are_symmetric(case_store, case):
    with case_store._open_workspace() as workspace:
        task_pair = workspace.resolve_ref("main").get_tasks([f"{case} 1", f"{case} 2"])
        for first_task, second_task in (task_pair, task_pair[::-1]):
            overlaps = find_overlap(workspace, [first_task], [second_task])
            overlap_kinds = [match.by for shared_task in overlaps for match in shared_task.matches]
            assert overlap_kinds == CASES[case][2]


def test_pin_exclude_omits_exactly_the_overlapping_tasks(case_store):
    case_store.pin("eval", where="task_id~* 2")
    overlaps = case_store.overlap("main", "eval")
    train_bench = case_store.pin("train", exclude="eval")
    assert train_bench.excluded == len(overlaps)
    assert train_bench.tasks == 2 * len(CASES) - len(overlaps)
    assert case_store.overlap("train", "eval") == case_store.overlap("eval", "train") == []


def test_overlap_matches_versions_by_id_and_copies_by_digest(store, pool, tmp_path):
    store.add([pool, make_task(tmp_path / "x@39783384527b")])
    store.pin("old")
    make_task(pool / "beta", {"instruction.md": "Anew.\n"})
    store.add([pool / "beta", make_task(tmp_path / "x@0123456789ab")])
    store.add(pool / "alpha", prefix="copy-")
    store.retire(["alpha", "x@39783384527b"], note="moved")
    assert get_overlap_kinds(store, "main", "old") == {
        "beta": ["id"],
        "copy-alpha": ["digest"],
        "gamma": ["id", "digest"],
        "x@0123456789ab": ["id"],
    }


def test_overlap_uses_source_commit_of_imported_envelope(store, tmp_path):
    lines = []
    for name, commit in {"a": SHA, "b": SHA[:10], "c": OTHER_SHA}.items():
        make_task(tmp_path / "hub" / "tasks" / name)
        provenance = {"repo": "x/y", "commit": commit, "pool_revision": SHA}
        lines += [
            json.dumps({"schema": "forge-task.v1", "task_id": name, "provenance": provenance})
        ]
    (tmp_path / "hub" / "MANIFEST.jsonl").write_text("\n".join(lines))
    store.import_task_forge(tmp_path / "hub")
    store.pin("eval", "a")
    assert get_overlap_kinds(store, "main", "eval") == {
        "a": ["id", "digest", "commit"],
        "b": ["commit"],
    }


def test_task_id_yields_commits_but_not_image_or_environment_ids():
    assert commits.find_commits_in_task_id(f"instance_a__b-{SHA}-v{OTHER_SHA}") == {SHA}
    task_id = "owner__repo.1a2b3c4d.func_basic__0a1b2c3d"
    assert commits.find_commits_in_task_id(task_id) == {"1a2b3c4d"}
    assert commits.find_commits_in_task_id("synth.hips-autograd.mc4c9dcd05@39783384527b") == set()


def test_source_commit_prefers_repository_named_in_task_id():
    format_clone_command = "RUN git clone https://x.test/o/{}.git && git checkout {}\n".format
    checkouts = commits.parse_checkouts(
        (format_clone_command("pyenv", OTHER_SHA) + format_clone_command("Flask", SHA)).encode()
    )
    assert commits.select_source_commits("pallets__flask-12", set(), checkouts) == {SHA}
    assert commits.select_source_commits("task-12", {SHA}, checkouts) == {SHA}


@pytest.fixture
def same_commit_tasks(store, tmp_path):
    """Add 12 tasks with one commit and distinct solutions, and one unrelated task.

    The bench `eval` contains the first eight.
    """
    for index in range(12):
        files = make_patch_solution(make_patch(f"+    return {index}\n"))
        files |= make_metadata_file(f"base_commit = '{SHA}'")
        make_task(tmp_path / "pool" / f"t{index:02}", files | {"tests/data": f"hidden {index}"})
    make_task(tmp_path / "pool" / "unrelated", make_patch_solution(make_patch()))
    store.add(tmp_path / "pool")
    store.pin("eval", [f"t{index:02}" for index in range(8)])


def test_match_lists_at_most_five_task_ids(store, same_commit_tasks):
    overlaps = store.overlap("main", "eval")
    [match] = overlaps[-1].matches
    assert (len(overlaps), match.by, match.commit, match.more) == (12, "commit", SHA, True)
    assert match.others == ["t00", "t01", "t02", "t03", "t04"]


def test_ignore_allows_shared_commit(store, same_commit_tasks):
    with pytest.raises(ForgestoreError, match="each overlaps eval"):
        store.pin("train", ["t08", "t09"], exclude="eval")
    assert store.pin("train", exclude="eval", ignore="commit").tasks == 5
    assert store.overlap("train", "eval", ignore="commit") == []
    with pytest.raises(UsageError, match="comit"):
        store.overlap("train", "eval", ignore="comit")


def test_overlap_reads_each_file_once(store, same_commit_tasks, monkeypatch):
    read_calls = []
    original_read = ContentReader.read_file
    monkeypatch.setattr(
        ContentReader,
        "read_file",
        lambda content, *args: read_calls.append(args) or original_read(content, *args),
    )
    store.overlap("main", "eval")
    # The patches, solve.sh and the Dockerfile.
    assert len(read_calls) == len(set(read_calls)) == 13 + 2


def test_overlap_in_clone_fetches_only_compared_files(
    store, same_commit_tasks, tmp_path, forced_process_pool
):
    store.push(tmp_path / "remote")
    clone = Store.clone(tmp_path / "remote", tmp_path / "clone")
    assert clone.overlap("main", "eval") == store.overlap("main", "eval")
    shutil.rmtree(tmp_path / "remote")
    assert clone.cat("t03", "solution/solve.sh") == APPLY_SCRIPT.encode()
    with pytest.raises(ForgestoreError):
        clone.cat("t03", "tests/data")


def test_pin_exclude_fails_on_unreadable_content(store, same_commit_tasks):
    for pack in (store.path / "packs").rglob("*"):
        if pack.is_file():
            pack.unlink()
    with pytest.raises(ForgestoreError):
        store.pin("train", exclude="eval")
    assert [bench.name for bench in store.benches()] == ["eval"]


def test_cli_reports_overlap_and_excluded_count(store, same_commit_tasks):
    def run_command(command):
        return run_cli("--store", store.path, *command.split())

    assert f"t11   commit {SHA[:12]}" in run_command("overlap main eval").stdout
    result = run_command("pin train --exclude eval --json")
    assert json.loads(result.stdout)["excluded"] == 12
    assert "excluded 12 tasks shared with eval" in result.stderr
    assert run_command("overlap train eval --json").stdout == "[]\n"


LINE_LISTS = st.lists(
    st.sampled_from([f"line {index}\n" for index in range(6)]), min_size=1, max_size=12
)


@settings(max_examples=25)
@given(LINE_LISTS, LINE_LISTS)
def test_solution_digests_are_independent_of_diff_options(tmp_path_factory, old_lines, new_lines):
    directory = tmp_path_factory.mktemp("diff")
    solution_digests = []
    for side, lines in (("a", old_lines), ("b", [*new_lines, "news\n"])):
        (directory / side).mkdir()
        (directory / side / "calc.py").write_text("".join(lines))
    for options in ("-U0", "-U9 --patience", "-R --histogram"):
        command = f"git diff --no-index {options} a/calc.py b/calc.py"
        patch_bytes = subprocess.run(
            command.split(), cwd=directory, capture_output=True, check=False
        ).stdout
        solution_file = solutions.parse_solution_file(b"x.patch", patch_bytes)
        solution_digests.append(solutions.compute_solution_digests([solution_file], []))
    assert solution_digests[0].full_digests
    assert solution_digests == 3 * solution_digests[:1]
