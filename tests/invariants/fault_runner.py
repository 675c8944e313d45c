"""Run a scenario repeatedly from one initial state with injected faults, and read the results."""

import itertools
import random
import re
import shutil

from forgestore import NotFoundError, Store
from tests.helpers.common import snapshot_directory
from tests.invariants.task_factory import IS_LONG_RUN, assert_store_valid

_RANDOM_NAME = re.compile(r"\b[0-9a-f]{16}\b")


def read_history(store):
    """Verify `store`, and return its revision ids and bench names."""
    assert_store_valid(store)
    revision_ids = [revision.revision for revision in store.log()]
    bench_names = [bench.name for bench in store.benches()]
    return revision_ids, bench_names


def read_state(root):
    """Verify and return the user-visible state of the store, the remote and the output."""
    local_history = remote_history = [], []
    settings = {}, None
    if (root / "store/FORMAT").exists():
        store = Store(root / "store")
        local_history = read_history(store)
        settings = (store.remotes(), store.config("user.name"))
    if (root / "remote").exists():
        reader = Store.init(root.parent / "reader")
        try:
            reader.pull(root / "remote", everything=True)
            remote_history = (
                [revision.revision for revision in reader.log()],
                [bench.name for bench in reader.benches()],
            )
        except NotFoundError:
            pass
        shutil.rmtree(reader.path)
    output_files = snapshot_directory(root / "out") if (root / "out").exists() else None
    # A killed process leaves a temporary file in the output directory until the next write.
    for temp_path in (root / "out").glob(".forgestore-draft-*"):
        del output_files[temp_path.name]
    return local_history, remote_history, output_files, settings


def run_fault_trials(root, command, inject_fault, stride=1):
    """Inject a fault at successive calls, and yield (call index, whether the command failed).

    Each distinct outcome is yielded once, while `root` contains its files.
    """
    seen_outcomes = set()
    rng = random.Random(inject_fault.__name__)
    stride = 1 if IS_LONG_RUN else stride
    for start in itertools.count(0, stride):
        call_index = start + rng.randrange(stride)
        restore_initial_state(root)
        was_injected, has_failed = inject_fault(command, call_index)
        if not was_injected:
            assert call_index > 3, "the writes were not intercepted"
            return
        disk_state = frozenset(
            (_RANDOM_NAME.sub("", path), value)
            for path, value in snapshot_directory(root).items()
            if "/tmp" not in path and "/new/" not in path  # temporary files, which are never read
        )
        if (disk_state, has_failed) not in seen_outcomes:
            seen_outcomes.add((disk_state, has_failed))
            yield call_index, has_failed


def prepare_scenario(tmp_path, scenario):
    """Set up and run `scenario`. Return its root, its command, and the states before and after."""
    root = tmp_path / "root"
    root.mkdir()
    command = scenario(root)
    shutil.copytree(root, tmp_path / "start")
    old_state = read_state(root)
    command()
    return root, command, old_state, read_state(root)


def restore_initial_state(root):
    shutil.rmtree(root)
    shutil.copytree(root.parent / "start", root)
