"""Test the Harbor digest and link validation, with Harbor itself as the oracle."""

import json
import os
import random
import subprocess
from pathlib import Path

import pytest

from forgestore import Store
from tests.helpers.common import PROJECT_ROOT, make_task
from tests.task.support import assert_rejected, create_symlinks

HARBOR_PYTHON = PROJECT_ROOT / "build/harbor/bin/python"
MULTI_STEP_FILES = {"task.toml": '[[steps]]\nname = "one"\n', "steps/one/instruction.md": "First."}
NO_TESTS = {"tests/test.sh": None}
DEFAULT_IGNORE_CANDIDATES = [
    "a.pyc",
    ".DS_Store",
    "a.swp",
    "a.swo",
    "a~",
    "__pycache__/a",
    "b~/a",
    "c/__pycache__",
]


def make_files(*paths):
    return {path: os.fsencode(path) for path in paths}


# Each case is the files and the links to add to a basic package.
DIGEST_CASES = {
    "plain": ({}, {}),
    "root files": (make_files("README.md", "trajectory.json", "other", "runs/a", "GATE.json"), {}),
    "order": (
        make_files("tests/a/b", "tests/a-b", "tests/a0", "tests/B", "tests/é", "tests/😀"),
        {},
    ),
    "default ignores": (make_files(*(f"tests/{name}" for name in DEFAULT_IGNORE_CANDIDATES)), {}),
    "newline after a default ignore": (make_files("tests/a.pyc\n", "tests/a\nb/c.pyc"), {}),
    "empty gitignore": ({".gitignore": "", **make_files("tests/a.pyc")}, {}),
    "gitignore": (
        {".gitignore": "*.log\r\n!k.log\r\n/README.md\r\n"}
        | make_files("tests/a.log", "tests/k.log", "README.md"),
        {},
    ),
    "gitignore with a BOM": ({".gitignore": "\ufeff*.log\n", **make_files("tests/a.log")}, {}),
    "nested gitignore": ({"tests/.gitignore": "*\n"}, {}),
    "linked gitignore": ({"rules": "*.sh\n"}, {".gitignore": "rules"}),
    "dangling gitignore": (make_files("tests/a.pyc"), {".gitignore": "nowhere"}),
    "nested and negated": (
        {"tests/.harborignore": "*.log\nout/\n!out/k\n", "tests/d/.harborignore": "!k.log\n"}
        | make_files(
            "tests/a.log", "tests/d/k.log", "tests/d/a.log", "tests/out/k", "solution/a.log"
        ),
        {},
    ),
    "out of scope": ({".harborignore": "*\n", "environment/.harborignore": "*\n"}, {}),
    "per step": (
        {
            **MULTI_STEP_FILES,
            "steps/one/tests/.harborignore": "a\n",
            "steps/one/.harborignore": "*\n",
        }
        | make_files("steps/one/tests/a", "steps/one/solution/a", "steps/one/workdir/a"),
        {},
    ),
    "links to files": ({}, {"README.md": "instruction.md", "tests/a": "../solution/solve.sh"}),
    "links to directories": ({}, {"tests/a": "../solution", "environment/a": "../tests"}),
    "dangling link": ({}, {"tests/a": "nowhere"}),
    "link through missing directory": ({}, {"tests/a": "nowhere/../test.sh"}),
    "link to a file with a slash": ({}, {"tests/a": "test.sh/"}),
    "linked tests": (NO_TESTS | make_files("common/a", "common/d/b"), {"tests": "common"}),
    "linked tests with rules": (
        NO_TESTS | make_files("common/a", "common/b") | {"common/.harborignore": "a\n"},
        {"tests": "common"},
    ),
    "link to an excluded file": (
        {"solution/.harborignore": "solve.sh\n"},
        {"environment/a": "../solution/solve.sh"},
    ),
    "excluded link out": ({"tests/.harborignore": "a\n"}, {"tests/a": "../../../outside"}),
    "ignored link out": ({}, {"environment/a.pyc": "../../../outside"}),
    "name that is not UTF-8": (make_files("tests/caf\udce9"), {}),
    "gitignore that is not UTF-8": ({".gitignore": b"caf\xe9\n"}, {}),
}
LINK_CASES = {
    "out of tests": ({}, {"tests/a": "../../../outside"}),
    "out of solution": ({}, {"solution/d/a": "../../.."}),
    "out of a step": (MULTI_STEP_FILES, {"steps/one/workdir/a": "../../../../../outside"}),
    "absolute": ({}, {"tests/a": "/no/where"}),
    "tests itself": (NO_TESTS, {"tests": "../plain/tests"}),
    "by a second link": ({}, {"tests/a": "../hop", "hop": "../../outside"}),
    "within a linked directory": ({}, {"tests/a": "../common", "common/b": "../../../outside"}),
    "out of environment": ({}, {"environment/a": "../../../outside"}),
    "out of the root": ({}, {"a": "../../outside"}),
    "within the task": ({}, {"tests/a": "../environment/Dockerfile"}),
    "excluded": ({"tests/.harborignore": "venv/\n"}, {"tests/venv/python": "/no/where"}),
    "only gitignored": ({".gitignore": "a\n"}, {"tests/a": "/no/where"}),
    "excluded where it is reached": (
        {"tests/.harborignore": "b\n"},
        {"tests/a": "../common", "common/b": "/no/where"},
    ),
    "excluded in linked tests": (
        NO_TESTS | {"common/.harborignore": "b\n"},
        {"tests": "common", "common/b": "/no/where"},
    ),
    "ignore file outside the task": ({}, {"tests/.harborignore": "../../../outside"}),
}
SEEDS = range(150)
ROOT_DIRECTORIES = [
    "tests",
    "solution",
    "environment",
    "steps/one/tests",
    "steps/one/solution",
    "steps/one",
]
SUBDIRECTORIES = ["", "", "d/", "d/e/", "e/", "__pycache__/"]
FILENAMES = ["a", "b.log", "k.log", "c.pyc", "x y", "f~"]
PATTERNS = [
    "*",
    "a",
    "/a",
    "*.log",
    "k.log",
    "d",
    "d/",
    "/d/",
    "e/",
    "d/e",
    "d/*",
    "d/**",
    "**/e",
    "**/a",
    "*/",
    "*.py[co]",
    "?",
    "tests/",
    "#a",
]


def generate_random_case(seed):
    rng = random.Random(seed)

    def select_directory():
        return f"{rng.choice(ROOT_DIRECTORIES)}/{rng.choice(SUBDIRECTORIES)}"

    def generate_rules():
        patterns = rng.sample(PATTERNS, rng.randint(1, 4))
        return "\n".join(rng.choice(["", "", "!"]) + pattern for pattern in patterns)

    case_files = make_files(*(select_directory() + rng.choice(FILENAMES) for _ in range(20)))
    links = {}
    for index in range(rng.randint(0, 3)):
        parent = select_directory()
        target = rng.choice([*case_files, "environment", "nowhere"])
        links[f"{parent}link{index}.log"] = os.path.relpath(target, parent)
    case_files |= {
        select_directory() + ".harborignore": generate_rules() for _ in range(rng.randint(0, 5))
    }
    if rng.random() < 0.4:
        case_files[".gitignore"] = generate_rules()
    return MULTI_STEP_FILES | case_files, links


@pytest.fixture(scope="module")
def oracle_results(tmp_path_factory):
    """Harbor's results, and the stored Harbor digest of each accepted package, by name."""
    if not HARBOR_PYTHON.exists():
        pytest.skip("needs Harbor: run `make harbor`")
    directory = tmp_path_factory.mktemp("harbor")
    (directory / "outside").write_text("not the task's")
    cases = (
        DIGEST_CASES | LINK_CASES | {f"seed {seed}": generate_random_case(seed) for seed in SEEDS}
    )
    for name, (extra_files, links) in cases.items():
        create_symlinks(make_task(directory / "pool" / name, extra_files), links)
    output = subprocess.check_output(
        [
            HARBOR_PYTHON,
            "-I",
            "-Xutf8",
            Path(__file__).with_name("harbor_oracle.py"),
            directory / "pool",
        ],
        env=os.environ | {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"},
    )
    store = Store.init(directory / "store")
    store.add(directory / "pool", skip_invalid=True)
    return json.loads(output), {task.task_id: task.harbor_digest for task in store.ls()}


@pytest.mark.parametrize("name", DIGEST_CASES)
def test_digest_matches_harbor(oracle_results, name):
    harbor_results, stored_digests = oracle_results
    assert stored_digests[name] == harbor_results[name]["digest"]


def test_digest_matches_harbor_on_random_packages(oracle_results):
    harbor_results, stored_digests = oracle_results
    expected = {f"seed {seed}": harbor_results[f"seed {seed}"]["digest"] for seed in SEEDS}
    assert len(set(expected.values())) > len(SEEDS) // 2
    assert {name: stored_digests.get(name) for name in expected} == expected


@pytest.mark.parametrize("name", LINK_CASES)
def test_link_is_rejected_exactly_when_harbor_rejects_it(oracle_results, name):
    harbor_results, stored_digests = oracle_results
    reason = harbor_results[name]["error"]
    assert reason is None or "must stay within the task" in reason
    assert (name in stored_digests) == (reason is None)


@pytest.mark.parametrize("path", ["tests/a", "solution/a", "steps/one/a"])
def test_escaping_link_is_rejected(store, tmp_path, path):
    task = create_symlinks(
        make_task(tmp_path / "task", MULTI_STEP_FILES), {path: "../../../elsewhere"}
    )
    assert [problem.path for problem in assert_rejected(store, task)] == [str(task / path)]


@pytest.mark.parametrize("path", ["README.md", "environment/a", ".gitignore"])
def test_digest_is_none_if_it_depends_on_external_file(store, tmp_path, path):
    (tmp_path / "outside").write_text("not the task's")
    store.add(create_symlinks(make_task(tmp_path / "task"), {path: tmp_path / "outside"}))
    assert store.ls()[0].harbor_digest is None
