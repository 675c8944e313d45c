"""Test the verifier of an imported pull request with each available awk."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from forgestore.formats.swebenchv2 import changes, package
from forgestore.formats.swebenchv2.schema import PullRequest, PullRequestFile

OLD_SOURCE = "".join(f"def f{index}(x):\n    return x + {index}\n\n" for index in range(12))
FIRST_EDIT = "    if x is None:\n        raise ValueError('x is needed')\n    return x + 2\n"
SECOND_EDIT = "    total = sum(range(x), start=9)\n    return total // 7\n"
PARTIAL_SOURCE = OLD_SOURCE.replace("    return x + 2\n", FIRST_EDIT)
NEW_SOURCE = PARTIAL_SOURCE.replace("    return x + 9\n", SECOND_EDIT)


@pytest.fixture(scope="module", params=["awk", "busybox"])
def search_path(request, tmp_path_factory):
    if request.param == "awk":
        return os.environ["PATH"]
    directory = tmp_path_factory.mktemp("bin")
    busybox = shutil.which("busybox")
    if not busybox:
        pytest.skip("busybox-static is not installed")
    subprocess.run([busybox, "--install", "-s", directory], check=True)
    return str(directory)


def run_verifier(search_path, before, after, work_files):
    """Return the score of `work_files` for the change from `before` to `after`.

    Each argument maps paths to contents. In `work_files`, a `Path` value becomes a symlink.
    """
    files = [
        changes.FileChange(
            name, name, *(tree[name].encode() if name in tree else None for tree in (before, after))
        )
        for name in before | after
    ]
    task_files = package.generate_package_files(
        "a/b", PullRequest("q", [PullRequestFile("", "added")]), changes.ChangeSet(files, {}), ""
    )
    with tempfile.TemporaryDirectory() as temp_directory:
        root = Path(temp_directory)
        all_files = task_files | {f"work/{name}": text for name, text in work_files.items()}
        for name, data in all_files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(data, Path):
                (root / name).symlink_to(data)
            else:
                (root / name).write_bytes(data.encode() if isinstance(data, str) else data)
        command = ["sh", root / "tests/test.sh", root / "work", root / "reward"]
        subprocess.run(
            command, env={"PATH": search_path}, check=True, capture_output=True, timeout=60
        )
        return float((root / "reward").read_text())


def test_score_reflects_similarity_to_merged_change(search_path):
    def score_source(text, extra_files=None):
        return run_verifier(
            search_path,
            {"a.py": OLD_SOURCE},
            {"a.py": NEW_SOURCE},
            {"a.py": text} | (extra_files or {}),
        )

    assert (score_source(OLD_SOURCE), score_source(NEW_SOURCE)) == (0, 1)
    assert 0.35 < score_source(PARTIAL_SOURCE) < 0.65
    assert 0.65 < score_source(NEW_SOURCE.replace("total", "result")) < 1
    assert 0.5 < score_source(OLD_SOURCE + FIRST_EDIT + SECOND_EDIT) < 0.9
    assert score_source(NEW_SOURCE.replace("\n", "\r\n").rstrip("\n")) == 1
    assert score_source(NEW_SOURCE, {"__pycache__/a.pyc": "x" * 999, ".git/HEAD": "ref"}) == 1
    assert score_source("") < 0.05
    assert score_source(OLD_SOURCE.replace("x", "y")) < 0.1
    assert score_source(NEW_SOURCE, {f"junk/{index}.py": OLD_SOURCE for index in range(5)}) < 0.2
    assert score_source(NEW_SOURCE + "".join(f"v{index} = {index}\n" for index in range(200))) < 0.2
    assert score_source(NEW_SOURCE + "x" * 2_000_000) == 0


def test_deleting_everything_scores_low_for_mostly_deleting_change(search_path):
    before = {"a.py": OLD_SOURCE, "gone.py": NEW_SOURCE * 50}
    after = {"a.py": NEW_SOURCE.upper()}
    assert run_verifier(search_path, before, after, {}) < 0.1
    assert run_verifier(search_path, before, after, {"a.py": ""}) < 0.25


def test_symlink_to_solution_scores_zero(search_path, tmp_path):
    (tmp_path / "a.py").write_text(NEW_SOURCE)
    versions = {"src/a.py": OLD_SOURCE}, {"src/a.py": NEW_SOURCE}
    assert run_verifier(search_path, *versions, {"src/a.py": tmp_path / "a.py"}) == 0
    assert run_verifier(search_path, *versions, {"src": tmp_path}) == 0


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"a": "x\r\ny\r\n"}, {"a": "x\ny\n"}),
        ({"a": "x"}, {"a": "x\n"}),
        ({"a": "if x:\n  y\n"}, {"a": "if x:\n    y\n"}),
        ({"a": "}\na\n}\nb\n}\n"}, {"a": "}\nb\n}\na\n}\n"}),
        ({"a": "1.0\r\n"}, {"a": "1.00\n"}),
        ({}, {"pkg/__init__.py": ""}),
        ({"a": ""}, {}),
        ({"a": "x\n"}, {"a/b": "x\n"}),
        ({"-v": "é\n"}, {" 7 $(x) 'é' \\*/" + "n" * 200: "日本\n", "node_modules/a=b": "x"}),
        ({"a": "a," * 300_000}, {"a": "a," * 300_000 + "b"}),
    ],
    ids=range(10),
)
def test_minimal_change_scores_zero_before_and_one_after(search_path, before, after):
    assert run_verifier(search_path, before, after, before) == 0
    assert run_verifier(search_path, before, after, after) == 1


TREES = st.dictionaries(st.sampled_from(["a", "b c", "d/é"]), st.text("ab1( é\r\n", max_size=12))


@settings(max_examples=6)
@given(TREES, TREES, TREES)
def test_score_is_between_zero_and_one(search_path, before, after, work_files):
    assume(before != after)
    assert run_verifier(search_path, before, after, before) == 0
    assert run_verifier(search_path, before, after, after) == 1
    assert 0 <= run_verifier(search_path, before, after, work_files) <= 1
