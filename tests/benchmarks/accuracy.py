"""Measure the audit's accuracy on real fixes: injected copies detected, and false positives.

python -m tests.benchmarks.accuracy --root DEBIAN.tar [--root MORE.tar] REPOSITORY...
"""

import argparse
import base64
import gzip
import io
import marshal
import random
import re
import struct
import subprocess
import tarfile
import tempfile
from collections import Counter
from importlib.util import MAGIC_NUMBER
from pathlib import Path

from forgestore.fs.layered import LayeredFileSystem
from forgestore.fs.overlay import LayerTree
from forgestore.fs.random_access import InMemoryFile
from forgestore.image.byte_range import ByteRange
from forgestore.leaks import task_spec
from forgestore.leaks.audit_batch import AuditBatch
from forgestore.leaks.view_builder import AgentViewBuilder
from tests.helpers.common import make_tar, make_task
from tests.leaks.audit.support import make_zip

TEST_PATH_PATTERN = re.compile(r"(^|/)(tests?|testing|testdata)/|_test\.\w+$|(^|/)test_")
CODE_PATH_PATTERN = re.compile(r"\.(py|go|js|ts|rs|c|h|java)$")
BATCH_SIZE = 25


def run_git(repository, *arguments):
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@b", "-C", repository, *arguments]
    return subprocess.run(command, capture_output=True, check=True).stdout


class FixCommit:
    """A commit used as a task: its code is the solution, and its tests are withheld."""

    def __init__(self, repository, commit):
        self.repository = repository
        self.commit = commit
        output = run_git(repository, "diff", "-z", "--name-only", "--diff-filter=AM", f"{commit}^!")
        paths = output.decode().split("\0")[:-1]
        self.test_paths = [path for path in paths if TEST_PATH_PATTERN.search(path)]
        self.solution_paths = [path for path in paths if path not in self.test_paths]
        self.code_paths = list(filter(CODE_PATH_PATTERN.search, self.solution_paths))

    def read_files(self, paths, commit=None):
        return {
            path: run_git(self.repository, "show", f"{commit or self.commit}:{path}")
            for path in paths
        }

    def read_patch(self):
        return run_git(self.repository, "diff", f"{self.commit}^!", "--", *self.solution_paths)

    def write_package(self, directory):
        solution = {"solution/gold.patch": self.read_patch()}
        solution["solution/solve.sh"] = "#!/bin/sh\ngit apply /solution/gold.patch\n"
        withheld_tests = {
            f"tests/hidden/{path}": data for path, data in self.read_files(self.test_paths).items()
        }
        return make_task(directory / self.commit, solution | withheld_tests)

    def build_start_layer(self, directory):
        """Return a layer with the parent's files in /workspace, as one commit."""
        worktree = directory / f"{self.commit}-work"
        layer_path = directory / f"{self.commit}.tar"
        archive = run_git(self.repository, "archive", f"{self.commit}^")
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            tar.extractall(worktree, filter="tar")
        for command in ("init -q", "add -Af", "commit -qm start"):
            run_git(worktree, "-c", "core.compression=1", *command.split())
        subprocess.run(
            ["tar", "-cf", layer_path, "-C", worktree, "--xform=s,^\\.,workspace,S", "."],
            check=True,
        )
        return LayerTree(ByteRange.from_paths("start", [str(layer_path)]).open())

    def iter_injected_leaks(self):
        """Yield the name and the files of each kind of solution leak to inject into an image."""
        fixed_files = self.read_files(self.solution_paths)
        patch = self.read_patch()
        site_packages = "usr/lib/python3/site-packages"
        installed_files = {f"{site_packages}/{path}": data for path, data in fixed_files.items()}
        yield "an installed copy", installed_files
        yield "the patch", {"home/user/fix.patch": patch}
        script = b"base64 -d <<E\n%sE\n" % base64.encodebytes(patch)
        yield "base64 in a script", {"root/setup.sh": script}
        backup_files = {f"workspace/{path}.orig": data for path, data in fixed_files.items()}
        yield ".orig in the workdir", backup_files
        yield "a .tar.gz", {"opt/src.tgz": gzip.compress(make_tar(fixed_files))}
        edited_files = {
            path: b"# a copy\n" + data.replace(b"\n", b"\r\n") for path, data in fixed_files.items()
        }
        yield "an edited copy in a wheel", {"root/.cache/pip/a.whl": make_zip(edited_files)}
        if self.test_paths:
            test_archive = make_tar(self.read_files(self.test_paths))
            yield "withheld tests in a tar", {"opt/tests.tar": test_archive}
        is_python = all(path.endswith(".py") for path in self.code_paths)
        if is_python and (bytecode := compile_bytecode(fixed_files)):
            yield "bytecode alone", bytecode


def compile_bytecode(files):
    try:
        return {
            f"tmp/{path}c": MAGIC_NUMBER
            + struct.pack("<3I", 0, 0, len(source))
            + marshal.dumps(compile(source, path, "exec"))
            for path, source in files.items()
            if path.endswith(".py")
        }
    except SyntaxError:
        return None


def sample_fixes(repository, fix_count, seed):
    output = run_git(repository, "rev-list", "--no-merges", "-i", "--grep=fix", "-n1500", "HEAD")
    commits = output.decode().split()
    random.Random(seed).shuffle(commits)
    candidates = (
        fix for fix in (FixCommit(repository, commit) for commit in commits) if fix.code_paths
    )
    return [fix for _, fix in zip(range(fix_count), candidates, strict=False)]


def measure_batch(batch, root_layers, outcome_counts):
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory)
        cases = []
        audit_batch = AuditBatch(directory)

        def build_view(*layers):
            file_system = LayeredFileSystem([*root_layers, *layers])
            return AgentViewBuilder(file_system, "/", "/workspace", directory)

        for fix in batch:
            task = task_spec.read_spec(fix.write_package(directory))
            start_layer = fix.build_start_layer(directory)
            clean_view = build_view(start_layer)
            cases.append((fix, task, start_layer, clean_view))
            audit_batch.add_task(task, clean_view)
        for fix, task, start_layer, clean_view in cases:
            report = audit_batch.audit_task(task, clean_view)
            outcome_counts["tasks"] += 1
            outcome_counts[report.verdict] += 1
            if report.verdict == "leak":
                print("flagged", fix.commit, report.findings[0])
                continue
            group = "signature" if "too small" not in (report.reason or "") else "none"
            outcome_counts[group] += 1
            for name, files in fix.iter_injected_leaks():
                leaking_view = build_view(start_layer, LayerTree(InMemoryFile(make_tar(files))))
                is_found = audit_batch.audit_task(task, leaking_view).verdict == "leak"
                outcome_counts[group, name, "injected"] += 1
                outcome_counts[group, name, "found"] += is_found
                if group == "signature" and not is_found:
                    print("missed", fix.commit, name)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repositories", nargs="+")
    parser.add_argument("--root", action="append", required=True, help="a layer, as a tar")
    parser.add_argument("--per-repository", type=int, default=70)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    outcome_counts = Counter()
    root_layers = [LayerTree(ByteRange.from_paths(path, [path]).open()) for path in options.root]
    for repository in options.repositories:
        sampled_fixes = sample_fixes(repository, options.per_repository, options.seed)
        for start_index in range(0, len(sampled_fixes), BATCH_SIZE):
            measure_batch(
                sampled_fixes[start_index : start_index + BATCH_SIZE], root_layers, outcome_counts
            )
    print(
        {
            key: outcome_count
            for key, outcome_count in outcome_counts.items()
            if isinstance(key, str)
        }
    )
    print("| Injected as | Found, with a signature | Found, without |\n|---|---|---|")
    for name in dict.fromkeys(key[1] for key in outcome_counts if isinstance(key, tuple)):
        cells = [
            f"{outcome_counts[group, name, 'found']} of {outcome_counts[group, name, 'injected']}"
            for group in ("signature", "none")
        ]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
