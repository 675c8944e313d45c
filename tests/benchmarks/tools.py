"""The commands with which each tool adds and checks out a pool, at its fastest settings.

A method that returns steps runs its setup immediately; only the steps are timed. Peers that support
compression use their fastest level, because forgestore also compresses.
"""

import importlib.metadata
import os
import random
import re
import shutil
import sys
from abc import ABC, abstractmethod
from pathlib import Path

from tests.benchmarks import fast_import
from tests.benchmarks.process import CORE_COUNT, MB, Step, run_steps
from tests.benchmarks.workspace import BenchmarkWorkspace, WorkloadPool, measure_megabytes

SAMPLE_SIZE = 100


class Tool(ABC):
    """A program that stores a pool and writes verified copies of it."""

    name: str
    program: str

    def __init__(self, workspace: BenchmarkWorkspace) -> None:
        self.workspace = workspace

    def is_installed(self) -> bool:
        """Return whether the program can be run."""
        return shutil.which(self.program) is not None

    def get_version(self) -> str:
        """Return the program's name and version."""
        match = re.search(r"\d+\.\d+[\w.]*", run_steps([self._build_version_step()]).output)
        return f"{Path(self.program).name} {match[0] if match else '(unknown version)'}"

    def _build_version_step(self) -> Step:
        return Step([self.program, "--version"])

    def measure_stored_mb(self, store: Path) -> float:
        """Return the size of `store` in megabytes."""
        return measure_megabytes(store)

    @abstractmethod
    def init_store(self, store: Path, pool: WorkloadPool) -> None:
        """Create an empty store at `store`, configured for `pool`."""

    @abstractmethod
    def add_pool(self, store: Path, pool: WorkloadPool) -> list[Step]:
        """Return the steps that add `pool` to `store` as one revision."""

    def add_unchanged(self, store: Path, pool: WorkloadPool) -> list[Step]:
        """Return the steps that add `pool` to a `store` that already contains it."""
        return self.add_pool(store, pool)

    def add_new_tasks(self, store: Path, extra_pool: WorkloadPool) -> list[Step]:
        """Return the steps that add the tasks of `extra_pool` to a non-empty `store`."""
        return self.add_pool(store, extra_pool)

    def checkout_pool(self, store: Path, pool: WorkloadPool, output_path: Path) -> list[Step]:
        """Return the steps that check out `pool` to the new `output_path`, and verify it."""
        raise NotImplementedError

    def save_image(self, store: Path, archive: Path, output_path: Path) -> list[Step]:
        """Return the steps that write and verify the image of `archive` in `output_path`."""
        raise NotImplementedError


class Forgestore(Tool):
    """The `forgestore` executable in the same directory as the running interpreter."""

    name = "forgestore"
    program = str(Path(sys.executable).with_name("forgestore"))

    def get_version(self) -> str:
        return f"{self.name} {importlib.metadata.version(self.name)}"

    def build_step(self, store: Path, *args: str | Path) -> Step:
        """Return the step that runs forgestore with `args` on `store`."""
        return Step([self.program, "--store", store, *args])

    def pin_sample(self, store: Path) -> str:
        """Pin a sample of the tasks, and return the bench's name."""
        options = ["--sample", str(SAMPLE_SIZE), "--seed", "1"]
        run_steps([self.build_step(store, "pin", "sample", *options)])
        return "sample"

    def init_store(self, store: Path, pool: WorkloadPool) -> None:
        run_steps([self.build_step(store, "init")])

    def add_pool(self, store: Path, pool: WorkloadPool) -> list[Step]:
        if pool.list_archives():
            return [self.build_step(store, "image", "add", *pool.list_archives())]
        return [self.build_step(store, "add", pool.path)]

    def save_image(self, store: Path, archive: Path, output_path: Path) -> list[Step]:
        return [
            self.build_step(store, "image", "save", archive.stem, "-o", output_path / archive.name)
        ]

    def checkout_pool(self, store: Path, pool: WorkloadPool, output_path: Path) -> list[Step]:
        return [self.build_step(store, "checkout", "main", output_path)]

    def checkout_sample(self, store: Path, pool: WorkloadPool, output_path: Path) -> list[Step]:
        """Return the steps that check out `SAMPLE_SIZE` tasks to `output_path`."""
        return [self.build_step(store, "checkout", self.pin_sample(store), output_path)]


class Baseline(Forgestore):
    """Another installation of forgestore, to compare two versions in the same run."""

    name = "baseline"
    program = os.environ.get("FORGESTORE_BENCHMARK_BASELINE", "$FORGESTORE_BENCHMARK_BASELINE")

    def get_version(self) -> str:
        return f"{self.name} {Tool.get_version(self)}"


class Git(Tool):
    """Git, which stores a pool with `git add` and `git commit`.

    Git does not hash the files that it checks out, so `sha256sum` verifies them.
    """

    name = "git"
    program = "git"
    # With this threshold every blob streams into one pack, instead of a file of its own.
    settings: tuple[str, ...] = ("core.compression=1", "core.bigFileThreshold=1")

    def _build_environment(self, store: Path, index: Path | None = None) -> dict[str, str]:
        # Workers wait on the file system, so four for each core are faster than one.
        settings = ["gc.auto=0", "maintenance.auto=false", f"checkout.workers={4 * CORE_COUNT}"]
        settings += ["user.name=bench", "user.email=bench@example.com", *self.settings]
        return {
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CONFIG_SYSTEM": os.devnull,
            "GIT_CONFIG_PARAMETERS": " ".join(f"'{setting}'" for setting in settings),
            "GIT_DIR": str(store),
            "GIT_WORK_TREE": ".",
            "GIT_INDEX_FILE": str(index or store / "index"),
        }

    def _build_step(self, store: Path, tree: Path, *args: str, index: Path | None = None) -> Step:
        return Step(["git", *args], tree, self._build_environment(store, index))

    def init_store(self, store: Path, pool: WorkloadPool) -> None:
        run_steps([Step(["git", "init", "--quiet", "--bare", "--template=", "-b", "main", store])])

    def add_pool(self, store: Path, pool: WorkloadPool) -> list[Step]:
        return [
            self._build_step(store, pool.path, "add", "."),
            self._build_step(store, pool.path, "commit", "--quiet", "-m", "add"),
        ]

    def add_unchanged(self, store: Path, pool: WorkloadPool) -> list[Step]:
        # There is nothing to commit.
        return self.add_pool(store, pool)[:1]

    def add_new_tasks(self, store: Path, extra_pool: WorkloadPool) -> list[Step]:
        # `git commit` would first stat every file in the index, which doubles the time.
        commit = 'git update-ref HEAD "$(git commit-tree -p HEAD -m more "$(git write-tree)")"'
        return [
            self._build_step(store, extra_pool.path, "add", *extra_pool.list_tasks()),
            Step(["sh", "-c", commit], extra_pool.path, self._build_environment(store)),
        ]

    def measure_stored_mb(self, store: Path) -> float:
        # The index belongs to a working tree, and is not part of a clone.
        index_bytes = sum(index.stat().st_size for index in store.glob("index"))
        return measure_megabytes(store) - index_bytes / MB

    def checkout_pool(self, store: Path, pool: WorkloadPool, output_path: Path) -> list[Step]:
        output_path.mkdir()
        index = self.workspace.make_temp_path()
        return [
            self._build_step(store, output_path, "read-tree", "-u", "--reset", "main", index=index),
            self.workspace.build_checksum_step(pool, pool.list_tasks(), output_path),
        ]

    def checkout_sample(self, store: Path, pool: WorkloadPool, output_path: Path) -> list[Step]:
        """Return the steps that check out `SAMPLE_SIZE` tasks to `output_path`."""
        output_path.mkdir()
        tasks = sorted(random.Random(1).sample(pool.list_tasks(), SAMPLE_SIZE))
        index = self.workspace.make_temp_path()
        return [
            self._build_step(store, output_path, "checkout", "main", "--", *tasks, index=index),
            self.workspace.build_checksum_step(pool, tasks, output_path),
        ]


class GitFastImport(Git):
    """Git, storing a pool by piping a script's output to `git fast-import`."""

    name = "git-fast-import"
    settings: tuple[str, ...] = ("core.compression=1",)

    def add_pool(self, store: Path, pool: WorkloadPool) -> list[Step]:
        command = [sys.executable, "-I", "-S", fast_import.__file__]
        return [Step(command, pool.path, self._build_environment(store))]


class GitUncompressed(GitFastImport):
    """`git fast-import` without compression, included as a reference point."""

    name = "git-uncompressed"
    settings = ("core.compression=0",)


class GitGc(Git):
    """Git configured for minimum size, with zlib's default level and `git gc`."""

    name = "git-gc"
    settings = ()

    def add_pool(self, store: Path, pool: WorkloadPool) -> list[Step]:
        return [*super().add_pool(store, pool), self._build_step(store, pool.path, "gc", "--quiet")]


class GitLfs(Git):
    """Git, with tar files stored in Git LFS."""

    name = "git-lfs"
    program = "git-lfs"
    settings = ("filter.lfs.process=git-lfs filter-process", "filter.lfs.required=true")

    def init_store(self, store: Path, pool: WorkloadPool) -> None:
        super().init_store(store, pool)
        (store / "info").mkdir()
        (store / "info" / "attributes").write_text("*.tar filter=lfs -text\n")


class Dvc(Tool):
    """DVC without git. DVC does not hash a checkout, so `sha256sum` verifies it."""

    name = "dvc"
    program = "dvc"

    def build_step(self, project: Path, *args: str) -> Step:
        # The site cache contains the hashes of unchanged files, and is machine-wide by default.
        env = {"DVC_NO_ANALYTICS": "1", "DVC_SITE_CACHE_DIR": str(project / ".dvc" / "site")}
        return Step(["dvc", "--quiet", *args], project, env)

    def _build_version_step(self) -> Step:
        return Step(["dvc", "--version"], env={"DVC_NO_ANALYTICS": "1"})

    def make_project(self, project: Path, store: Path) -> None:
        # Written directly, so that no DVC command ever runs with its update check on.
        (project / ".dvc").mkdir(parents=True)
        (project / ".dvc" / "config").write_text(
            "[core]\nno_scm = true\nanalytics = false\ncheck_update = false\n"
            f"[cache]\ntype = copy\ndir = {store / 'cache'}\n"
        )

    def init_store(self, store: Path, pool: WorkloadPool) -> None:
        self.make_project(store, store)
        # DVC tracks only what is inside its project.
        run_steps([Step(["cp", "-a", pool.path, store / "pool"])])

    def add_pool(self, store: Path, pool: WorkloadPool) -> list[Step]:
        return [self.build_step(store, "add", "--no-relink", "pool")]

    def measure_stored_mb(self, store: Path) -> float:
        return measure_megabytes(store / "cache")

    def checkout_pool(self, store: Path, pool: WorkloadPool, output_path: Path) -> list[Step]:
        self.make_project(output_path, store)
        shutil.copy(store / "pool.dvc", output_path)
        return [
            self.build_step(output_path, "checkout"),
            self.workspace.build_checksum_step(pool, pool.list_tasks(), output_path / "pool"),
        ]


class Restic(Tool):
    """restic, which checks every blob against its hash as it restores."""

    name = "restic"
    program = "restic"
    password = "bench"

    def build_step(self, store: Path, *args: str | Path, cwd: Path | None = None) -> Step:
        # A cache would only be a second copy of a local repository's metadata.
        command = ["restic", "--quiet", "--no-cache", "--repo", store, *args]
        return Step(command, cwd, {"RESTIC_PASSWORD": self.password})

    def _build_version_step(self) -> Step:
        return Step(["restic", "version"])

    def init_store(self, store: Path, pool: WorkloadPool) -> None:
        run_steps([self.build_step(store, "init", "--repository-version", "2")])

    def add_pool(self, store: Path, pool: WorkloadPool) -> list[Step]:
        return [self.build_step(store, "backup", ".", cwd=pool.path)]

    def checkout_pool(self, store: Path, pool: WorkloadPool, output_path: Path) -> list[Step]:
        return [self.build_step(store, "restore", "--no-lock", "latest", "--target", output_path)]

    def save_image(self, store: Path, archive: Path, output_path: Path) -> list[Step]:
        options = ("--no-lock", "--target", output_path, "--include", archive.name)
        return [self.build_step(store, "restore", "latest", *options)]


class Borg(Tool):
    """borg without encryption. It verifies each chunk's hash on extraction."""

    name = "borg"
    program = "borg"
    no_metadata_flags = ("--noacls", "--noxattrs", "--noflags")

    def _build_step(self, *args: str | Path, cwd: Path | None = None) -> Step:
        env = {"BORG_BASE_DIR": str(self.workspace.temp_directory / "borg")}
        return Step(["borg", *args], cwd, env)

    def init_store(self, store: Path, pool: WorkloadPool) -> None:
        run_steps([self._build_step("init", "--encryption", "none", store)])

    def add_pool(self, store: Path, pool: WorkloadPool) -> list[Step]:
        flags = ["--compression", "lz4", *self.no_metadata_flags]
        return [self._build_step("create", *flags, f"{store}::main", ".", cwd=pool.path)]

    def checkout_pool(self, store: Path, pool: WorkloadPool, output_path: Path) -> list[Step]:
        output_path.mkdir()
        return [
            self._build_step("extract", *self.no_metadata_flags, f"{store}::main", cwd=output_path)
        ]

    def save_image(self, store: Path, archive: Path, output_path: Path) -> list[Step]:
        arguments = [*self.no_metadata_flags, f"{store}::main", archive.name]
        return [self._build_step("extract", *arguments, cwd=output_path)]


class Skopeo(Tool):
    """skopeo, which stores images in an OCI layout and deduplicates entire layers."""

    name = program = "skopeo"

    def init_store(self, store: Path, pool: WorkloadPool) -> None:
        store.mkdir()

    def add_pool(self, store: Path, pool: WorkloadPool) -> list[Step]:
        compression = ["--dest-compress-format", "gzip", "--dest-compress-level", "1"]
        command = ["skopeo", "copy", "-q", *compression]
        return [
            Step([*command, f"docker-archive:{archive}", f"oci:{store}:{archive.stem}"])
            for archive in pool.list_archives()
        ]

    def save_image(self, store: Path, archive: Path, output_path: Path) -> list[Step]:
        source = f"oci:{store}:{archive.stem}"
        target = f"docker-archive:{output_path / archive.name}"
        return [Step(["skopeo", "copy", "-q", source, target])]


class Gzip(Tool):
    """gzip, which stores each image archive as a compressed file."""

    name = "gzip"
    program = "pigz"

    def init_store(self, store: Path, pool: WorkloadPool) -> None:
        store.mkdir()

    def add_pool(self, store: Path, pool: WorkloadPool) -> list[Step]:
        script = 'pigz < "$0" > "$1"'
        return [
            Step(["sh", "-c", script, archive, store / f"{archive.name}.gz"])
            for archive in pool.list_archives()
        ]


TOOLS = (
    Forgestore,
    Baseline,
    Git,
    GitFastImport,
    GitUncompressed,
    GitGc,
    GitLfs,
    Dvc,
    Restic,
    Borg,
    Skopeo,
    Gzip,
)
