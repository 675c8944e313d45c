"""Build test repositories with real git, using fixed dates and no network."""

import os
import shutil
import subprocess
from dataclasses import dataclass, field, replace
from pathlib import Path

STATE_COMMANDS = {
    "base": "rev-parse HEAD",
    "describe": "describe --tags",
    "status": "status --porcelain",
}
FSCK_COMMAND = "fsck --full --no-dangling --no-progress"
REFLOG_OPTION = "-c core.logAllRefUpdates=true"
CALC_SOURCE = "".join(f"def times_{factor}(x):\n    return x * {factor}\n" for factor in range(40))

_GIT_SETTINGS = [
    "user.name=Dev",
    "user.email=dev@example.invalid",
    "safe.directory=*",
    "gc.auto=0",
    "maintenance.auto=false",
    "protocol.allow=never",
    "protocol.file.allow=always",
    "core.logAllRefUpdates=false",
]


def run_git_raw(directory, *arguments, data=b"", day=30, check=True):
    """Run git from PATH and return its stdout. If `check` is false, errors are returned too."""
    date = f"{1_600_000_000 + day * 86_400} +0000"
    environment = {
        "GIT_AUTHOR_DATE": date,
        "GIT_COMMITTER_DATE": date,
        "GIT_CEILING_DIRECTORIES": str(directory.parent),
        "GIT_CONFIG_GLOBAL": os.devnull,
        "GIT_CONFIG_NOSYSTEM": "1",
        "GIT_NO_REPLACE_OBJECTS": "1",
        "GIT_OPTIONAL_LOCKS": "0",
        "LC_ALL": "C",
        "PATH": os.environ["PATH"],
    }
    settings = [argument for setting in _GIT_SETTINGS for argument in ("-c", setting)]
    command_line = ["git", *settings, "-C", directory, *arguments]
    process = subprocess.run(command_line, input=data, env=environment, capture_output=True)
    assert not (check and process.returncode), (directory, arguments, process.stderr)
    return b"failed: " + process.stderr + process.stdout if process.returncode else process.stdout


def run_git(directory, command, *arguments, day=30, check=True):
    """Run git with `command`, split on whitespace, followed by `arguments`, which are not split."""
    output = run_git_raw(directory, *command.split(), *map(str, arguments), day=day, check=check)
    return output.decode(errors="replace").rstrip("\n")


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def commit_files(repo, message, files, day=3):
    for name, content in files.items():
        write_file(repo / name, content)
    run_git(repo, "add -A")
    run_git(repo, "commit -qm", message, day=day)
    return run_git(repo, "rev-parse HEAD")


def list_object_ids(repo):
    return set(run_git(repo, "cat-file --batch-all-objects --batch-check=%(objectname)").split())


@dataclass
class RepositoryBuilder:
    """A checkout at its base commit, and an upstream outside the case that has later commits."""

    repo: Path
    upstream: Path
    markers: dict[str, str]
    base_object_ids: dict[Path, set[str]] = field(default_factory=dict)
    probes: list[tuple[Path, str]] = field(default_factory=list)
    overrides: dict = field(default_factory=dict)
    base: str = ""
    fix: str = ""
    tip: str = ""

    @property
    def solution(self):
        return f"{CALC_SOURCE}def solve():\n    return '{self.markers['code']}'\n"

    def create_history(self, object_format="sha1"):
        """Recreate both repositories: three commits in `repo`, and two more only in `upstream`."""
        for path in (self.repo, self.upstream):
            shutil.rmtree(path, ignore_errors=True)
        self.repo.mkdir(parents=True)
        run_git(self.repo, f"init -qb main --template= --object-format={object_format}")
        commit_files(
            self.repo, "Start", {"README": self.repo.name, ".gitignore": "build/\n"}, day=0
        )
        run_git(self.repo, "tag v0.1")
        commit_files(self.repo, "Add calc", {"src/calc.py": CALC_SOURCE}, day=1)
        run_git(self.repo, "tag -am Release v1.0", day=1)
        self.base = commit_files(
            self.repo, "Add tests", {"tests/test_calc.py": "import calc\n"}, day=2
        )
        self.base_object_ids[self.upstream] = list_object_ids(self.repo)
        shutil.copytree(self.repo, self.upstream)
        self.fix = commit_files(
            self.upstream, self.markers["message"], {"src/calc.py": self.solution}, day=10
        )
        self.tip = commit_files(
            self.upstream, "Polish", {"src/calc.py": self.solution + "# done\n"}, day=11
        )
        return self

    def create_nested_project(self, name):
        """Create a second project inside this checkout, which must also remain usable."""
        builder = replace(
            self, repo=self.repo / name, upstream=Path(f"{self.upstream}-{Path(name).name}")
        )
        builder.expect_unchanged(*STATE_COMMANDS.values(), FSCK_COMMAND)
        return builder.create_history()

    def pack_later_objects(self):
        return run_git_raw(
            self.upstream, "pack-objects", "--revs", "--stdout", data=b"main\n^main~2\n"
        )

    def add_loose_objects(self):
        run_git_raw(self.repo, "unpack-objects", "-q", data=self.pack_later_objects())
        return self

    def add_packed_objects(self, *options):
        run_git_raw(self.repo, "index-pack", "--stdin", *options, data=self.pack_later_objects())
        return self

    def expand_template(self, text):
        return text.format(**vars(self), **self.markers, solution=self.solution)

    def run_commands(self, *commands, directory=None):
        """Run git `commands`, expanding placeholders such as {fix}, {upstream} and {name}."""
        for command in commands:
            run_git(directory or self.repo, "", *map(self.expand_template, command.split()))
        return self

    def run_in_upstream(self, *commands):
        return self.run_commands(*commands, directory=self.upstream)

    def fetch_refspec(self, refspec):
        return self.run_commands(f"fetch -q --no-tags --no-write-fetch-head {{upstream}} {refspec}")

    def fetch_release_tag(self, *commands):
        return self.run_in_upstream(*commands).fetch_refspec("refs/tags/v2.0:refs/tags/v2.0")

    def add_file(self, name, content):
        write_file(
            self.repo / name, self.expand_template(content) if isinstance(content, str) else content
        )
        return self

    def clone_upstream(self, options=""):
        shutil.rmtree(self.repo)
        return self.run_commands(
            f"{REFLOG_OPTION} clone -q --template= {options} {{upstream}} {{repo}}",
            directory=self.upstream,
        )

    def expect_unchanged(self, *commands):
        """Require each of the git `commands` to print the same output after sealing."""
        self.probes += [(self.repo, command) for command in commands]
        return self
