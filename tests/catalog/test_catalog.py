"""Property tests of the catalog, with a dictionary as the model."""

from hypothesis import given
from hypothesis import strategies as st

from forgestore import Task
from forgestore.catalog.catalog import Catalog, CatalogEdit, TaskEntry
from forgestore.catalog.table import get_shard_path
from forgestore.storage.history.repository import History
from forgestore.storage.history.revision import CommitMetadata

SAME_SHARD_IDS = [
    f"t{index}" for index in range(20_000) if get_shard_path(f"t{index}") == get_shard_path("t0")
]
texts = st.text(max_size=5) | st.sampled_from(["\udcff", "\\udc", "a\nb", "\u2028"])
metadata_values = texts | st.booleans() | st.integers(-(2**62), 2**62) | st.floats(-1e30, 1e30)
tasks = st.builds(
    lambda task_id, labels, metadata: Task(
        task_id,
        "d",
        None,
        "l",
        "unbuilt",
        None,
        1,
        1,
        None,
        None,
        labels,
        metadata,
        (),
        (),
        (),
        {},
        None,
        False,
    ),
    st.sampled_from([*SAME_SHARD_IDS, "a\nb", "任务", "\udcfe", 'q"']),
    st.dictionaries(texts, texts, max_size=1),
    st.dictionaries(texts, metadata_values | st.lists(metadata_values, max_size=2), max_size=2),
)
steps = st.lists(st.builds(TaskEntry, tasks, st.booleans()), min_size=1, max_size=4)


@given(revisions=st.lists(steps, min_size=1, max_size=4))
def test_catalog_matches_dictionary_model(store, revisions):
    history = History(store.path / "git", "a <a@b>")
    parent = None
    model = {}
    for step in revisions:
        edits = {entry.task.task_id: entry for entry in step}
        revision_id = Catalog(history).stage_revision(
            [parent] if parent else [], CatalogEdit(edits), CommitMetadata("add", 1)
        )
        catalog = Catalog(history)
        revision = history.read_revision(revision_id)
        catalog.validate_revision(revision)
        changed_entries = {
            task_id: edits[task_id] for task_id in edits if model.get(task_id) != edits[task_id]
        }
        assert catalog.find_changed_entries(parent, revision) == changed_entries
        model = model | edits
        parent = revision
        sorted_entries = [model[task_id] for task_id in sorted(model)]
        assert catalog.find_entries(revision, [*model, "unknown"]) == model
        assert catalog.live_tasks.list_rows(revision) == [
            task for task, is_retired in sorted_entries if not is_retired
        ]
        assert catalog.retired_tasks.list_rows(revision) == [
            task for task, is_retired in sorted_entries if is_retired
        ]


def test_shard_path_is_stable_across_releases():
    assert get_shard_path("abc") == "46/30.jsonl"  # its SHA-256 starts ba 78
