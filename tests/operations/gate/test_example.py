"""An end-to-end test of the documented example, from a git history to a bench that Harbor runs."""

import json
import os
import sys
from pathlib import Path

from tests.helpers import harbor
from tests.helpers.common import PROJECT_ROOT, run_cli
from tests.helpers.container_tools import make_git_layer, make_shell_layer, run_command

SOLUTION_FRAGMENTS = {"slugify": "lowered=", "initials": "each_word"}
SEARCH_SCRIPT = """
set -e; cd /workspace
git log --all --reflog -p
git cat-file --batch-all-objects --batch | tr -d '\\0\\200-\\377'
git reflog --all
git fsck --full --unreachable --no-reflogs 2>&1
cat words.sh
"""


@harbor.needs_harbor
def test_example_produces_sealed_bench_that_harbor_solves(docker, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    docker.load_image([make_shell_layer(), make_git_layer()], ["localhost/tools:1"])
    run_command(
        "sh", PROJECT_ROOT / "docs/examples/forge.sh", tmp_path / "forge", "localhost/tools:1"
    )
    unsealed_output = docker.run_container("localhost/words:base", "sh", "-c", SEARCH_SCRIPT)
    assert all(fragment in unsealed_output for fragment in SOLUTION_FRAGMENTS.values())

    docker.remove_all()
    output_directory = tmp_path / "out"
    remote = tmp_path / "forge/remote"
    checkout_arguments = ["checkout", "words-v1", output_directory, "--from", remote, "--load"]
    run_cli("--store", tmp_path / "new", *checkout_arguments)
    tags = docker.list_tags()
    for agent, reward in ("oracle", 1), ("nop", 0):
        rewards = harbor.run_job(tmp_path / "harbor", output_directory / "tasks", agent)
        assert rewards == {name: {"reward": reward} for name in SOLUTION_FRAGMENTS}
    assert docker.list_tags() == tags

    for task in map(json.loads, (output_directory / "MANIFEST.jsonl").read_text().splitlines()):
        search_output = docker.run_container(task["env_id"], "sh", "-c", SEARCH_SCRIPT)
        assert "Helpers for words" in search_output
        assert SOLUTION_FRAGMENTS[task["task_id"]] not in search_output
        assert SOLUTION_FRAGMENTS["initials"] not in search_output
        assert "unreachable" not in search_output
