"""Build the measured steps. Each method prepares one run, and returns the steps to time."""

from pathlib import Path

from tests.benchmarks.process import Step, run_steps
from tests.benchmarks.tools import Forgestore, Git, Tool
from tests.benchmarks.workspace import BenchmarkWorkspace

API_ADD = "Store.init(Path(sys.argv[1])).add([Path(sys.argv[2])])"
API_CHECKOUT = "Store(Path(sys.argv[1])).checkout('main', Path(sys.argv[2]))"


class StepFactory:
    """Builds the steps for one tool on one workload."""

    def __init__(self, tool: Tool, workload: str, workspace: BenchmarkWorkspace) -> None:
        self.tool = tool
        self.workload = workload
        self.workspace = workspace
        self.pool = workspace.get_pool(workload)
        self._store: Path | None = None
        self._checkout: Path | None = None

    def discard_store(self) -> None:
        """Stop using a store that a failed run may have left incomplete."""
        self._store = None

    def get_store(self) -> Path:
        """Return a store that contains the pool. The store of the first `add` is reused."""
        if self._store is None:
            run_steps(self.add_pool())
        assert self._store is not None
        return self._store

    def _copy_store(self) -> Path:
        store_copy = self.workspace.make_temp_path()
        run_steps([Step(["cp", "-a", self.get_store(), store_copy])])
        return store_copy

    def measure_stored_mb(self) -> float:
        """Return the size of a store that contains the pool."""
        return self.tool.measure_stored_mb(self.get_store())

    def add_pool(self) -> list[Step]:
        """Return the steps that add the pool to an empty store."""
        store = self.workspace.make_temp_path(keep=self._store is None)
        self._store = self._store or store
        self.tool.init_store(store, self.pool)
        return self.tool.add_pool(store, self.pool)

    def add_unchanged(self) -> list[Step]:
        """Return the steps that add the pool to a store that already contains it."""
        return self.tool.add_unchanged(self.get_store(), self.pool)

    def add_new_tasks(self) -> list[Step]:
        """Return the steps that add ten new tasks from a separate directory."""
        extra_pool = self.workspace.get_pool(
            self.workload, start_index=len(self.pool.list_tasks()), task_count=10
        )
        return self.tool.add_new_tasks(self._copy_store(), extra_pool)

    def checkout_pool(self) -> list[Step]:
        """Return the steps that check out the entire pool."""
        return self.tool.checkout_pool(self.get_store(), self.pool, self.workspace.make_temp_path())

    def save_image(self) -> list[Step]:
        """Return the steps that write the first image as an archive."""
        output_path = self.workspace.make_temp_path()
        output_path.mkdir()
        return self.tool.save_image(self.get_store(), self.pool.list_archives()[0], output_path)

    def checkout_sample(self) -> list[Step]:
        """Return the steps that check out a sample of 100 tasks."""
        assert isinstance(self.tool, Forgestore | Git)
        return self.tool.checkout_sample(
            self._copy_store(), self.pool, self.workspace.make_temp_path()
        )

    # The following work has no peer.

    @property
    def _forgestore(self) -> Forgestore:
        assert isinstance(self.tool, Forgestore)
        return self.tool

    def _create_remote(self) -> tuple[Path, str]:
        """Return a directory remote with the pool, and the name of a 100-task bench in it."""
        store = self._copy_store()
        remote = self.workspace.make_temp_path()
        bench = self._forgestore.pin_sample(store)
        run_steps([self._forgestore.build_step(store, "push", remote)])
        return remote, bench

    def _build_api_steps(self, code: str, *paths: Path) -> list[Step]:
        imports = "import sys; from pathlib import Path; from forgestore import Store"
        python = Path(self.tool.program).with_name("python")
        return [Step([python, "-c", f"{imports}; {code}", *paths], self.workspace.temp_directory)]

    def print_help(self) -> list[Step]:
        """Return the step that runs `--help`, to measure start-up time."""
        return [Step([self.tool.program, "--help"])]

    def run_command(self, *args: str | Path) -> list[Step]:
        """Return the step that runs `args` on a copy of the store, to isolate each run."""
        return [self._forgestore.build_step(self._copy_store(), *args)]

    def push_store(self) -> list[Step]:
        """Return the step that pushes the store to an empty directory remote."""
        return self.run_command("push", self.workspace.make_temp_path())

    def clone_store(self) -> list[Step]:
        """Return the step that clones a directory remote."""
        remote, _ = self._create_remote()
        return [self._forgestore.build_step(self.workspace.make_temp_path(), "clone", remote)]

    def checkout_from(self, *, sample: bool = False) -> list[Step]:
        """Return the step that checks out from a directory remote into a new store."""
        remote, bench = self._create_remote()
        store = self.workspace.make_temp_path()
        output_path = self.workspace.make_temp_path()
        ref = bench if sample else "main"
        return [self._forgestore.build_step(store, "checkout", ref, output_path, "--from", remote)]

    def verify_checkout(self) -> list[Step]:
        """Return the step that verifies a checkout of the pool."""
        if self._checkout is None:
            output_path = self.workspace.make_temp_path(keep=True)
            run_steps(self.tool.checkout_pool(self.get_store(), self.pool, output_path))
            self._checkout = output_path
        return [Step([self.tool.program, "verify", self._checkout])]

    def add_through_api(self) -> list[Step]:
        """Return the step that creates a store and adds the pool through the Python API."""
        return self._build_api_steps(API_ADD, self.workspace.make_temp_path(), self.pool.path)

    def checkout_through_api(self) -> list[Step]:
        """Return the step that checks out the pool through the Python API."""
        return self._build_api_steps(
            API_CHECKOUT, self.get_store(), self.workspace.make_temp_path()
        )
