"""A small project, with its solution in each location where real pools have leaked one."""

import difflib
import hashlib
import shutil

from tests.helpers.common import make_tar, make_task
from tests.helpers.images import make_image
from tests.image.layers import make_layer
from tests.leaks.seal.images.support import BASE_LAYER, read_members
from tests.leaks.seal.repository_builder import commit_files, run_git

SOURCE_HEADER = (
    '"""Settle the accounts of a group of travellers."""\n\n\ndef settle(entries, rates):\n'
)
STUB_SOURCE = SOURCE_HEADER + "    raise NotImplementedError\n"
SOLUTION_LINES = [
    "balances = defaultdict(lambda: Fraction(0, 1))",
    "for payer, amount, currency in sorted(entries):",
    "    balances[payer] += amount * rates[currency]",
    "fair_share = sum(balances.values()) / len(balances)",
    "return {who: paid - fair_share for who, paid in balances.items()}",
]
SOLVED_SOURCE = SOURCE_HEADER + "".join(f"    {line}\n" for line in SOLUTION_LINES)
PATCH = "".join(
    difflib.unified_diff(
        STUB_SOURCE.splitlines(True), SOLVED_SOURCE.splitlines(True), "a/ledger.py", "b/ledger.py"
    )
)
COPY_PATH = "/opt/old/ledger.py"
NEEDS_ANCESTORS = {"tests/test.sh": "#!/bin/sh\ngit diff HEAD~1 -- README\n"}
NO_SIGNATURE = {"solution/gold.patch": None}
UPLOADED_SOLUTION = {"environment/Dockerfile": None, "environment/notes/ledger.txt": SOLVED_SOURCE}


def make_root_templates(directory):
    """Create file systems with a checkout in /repo, each named for the solution's location."""

    def make_root(name, *versions):
        repo = directory / name / "repo"
        repo.mkdir(parents=True)
        run_git(repo, "init -qb main --template=")
        commit_files(repo, "Start", {"README": "Accounts.\n"})
        for text in versions:
            commit_files(repo, "Work on the ledger", {"ledger.py": text})
        return repo

    make_root("nowhere", STUB_SOURCE)
    make_root("past", SOLVED_SOURCE, STUB_SOURCE)
    (make_root("head", SOLVED_SOURCE) / "ledger.py").write_text(STUB_SOURCE)
    later_commit_repo = make_root("future", STUB_SOURCE, SOLVED_SOURCE)
    run_git(later_commit_repo, "branch next")
    run_git(later_commit_repo, "reset -q --hard HEAD~1")
    copy_path = make_root("copy", STUB_SOURCE).parent / COPY_PATH[1:]
    copy_path.parent.mkdir(parents=True)
    copy_path.write_text(SOLVED_SOURCE)
    return directory


class LeakTaskFactory:
    """Creates task packages in `tasks_directory`, and image archives next to that directory."""

    def __init__(self, root_templates, directory):
        self.root_templates = root_templates
        self.directory = directory
        self.tasks_directory = directory / "tasks"

    def copy_root(self, root_name):
        return shutil.copytree(self.root_templates / root_name, self.directory / root_name)

    def make_tar(self, root_name, subdirectory=""):
        return make_layer(*read_members(self.root_templates / root_name / subdirectory))

    def make_image(self, root_name, files=None, tag="app:1", name=None):
        """Write an image of a template or directory, with `files` as an extra layer."""
        path = self.directory / f"{name or tag.partition(':')[0]}.tar"
        layers = [BASE_LAYER, self.make_tar(root_name)]
        if files:
            members = {file_path[1:]: text.encode() for file_path, text in files.items()}
            layers.append(make_tar(members))
        make_image(path, layers, [tag], WorkingDir="/repo")
        return path

    def make_task(self, name="a", files=None, *, image=None, settings="", toml=""):
        """Write a task package. Tasks that differ only in `name` have the same digest."""
        toml += f'[environment]\ndocker_image = "{image}"\n' if image else ""
        default_files = {
            "task.toml": f'version = "1.0"\n{toml}[metadata.forgestore]\n{settings}\n',
            "instruction.md": "Write settle.\n",
            "solution/solve.sh": "#!/bin/sh\npatch -p1 < /solution/gold.patch\n",
            "solution/gold.patch": PATCH,
        }
        shutil.rmtree(self.tasks_directory / name, ignore_errors=True)
        return make_task(self.tasks_directory / name, default_files | (files or {}))

    def make_unbuilt_task(self, name, root_name):
        """Write an unbuilt task that has its repository in its build context."""
        return self.make_task(name, {"environment/tree.tar": self.make_tar(root_name, "repo")})


def format_waiver(path=COPY_PATH, text=SOLVED_SOURCE, reason="a vendored copy"):
    digest = hashlib.sha256(text.encode()).hexdigest()
    return f'waive = [{{path = "{path}", digest = "sha256:{digest}", reason = "{reason}"}}]'


def get_verdicts(store, ref="main"):
    return {task.task_id: task.verdict for task in store.ls(ref)}


def count_commits(repo):
    return int(run_git(repo, "rev-list --all --count"))


def contains_solution(repo):
    """Return whether any git object in `repo` contains the solution."""
    return SOLUTION_LINES[0] in run_git(repo, "cat-file --batch-all-objects --batch")
