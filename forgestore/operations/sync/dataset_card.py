"""Generate a pool's dataset card on the Hub, and the manifest for the dataset viewer."""

from functools import partial

import msgspec

from forgestore.base.encoding import to_json
from forgestore.catalog import refs
from forgestore.catalog.task_summary import UNAUDITED, UNGATED, Assessed
from forgestore.operations.query import markdown
from forgestore.operations.sync import dataset_readme
from forgestore.operations.workspace import Workspace
from forgestore.remote.backends.huggingface.backend import (
    MANIFEST_FILENAME,
    DatasetCard,
    HubBackend,
)
from forgestore.remote.remote import Remote
from forgestore.storage.history.repository import RefSnapshot

_COUNT_COLUMNS = ("files", "size", "attempted", "solved", "stopped", "errors")
_SECTION_TEMPLATE = """\
A pool of coding-agent tasks, kept with forgestore. `{manifest}` has a row for each task.

## Summary

{summary}

## Benches

{benches}

## How to pull

```sh
# one bench, or main for the whole pool, verified
forgestore checkout BENCH DIR --from {url}
# the history, with content as it is needed
forgestore clone {url}
```

## Ledger

{ledger}"""


def attach_dataset_card(workspace: Workspace, remote: Remote, ref_snapshot: RefSnapshot) -> None:
    """Add a description of the pool at `ref_snapshot` to the commit of the remote's next head."""
    hub = remote.backend
    catalog = workspace.catalog
    assert isinstance(hub, HubBackend)
    head = catalog.read_revision(ref_snapshot.main)
    tasks = catalog.summarize_tasks(head, catalog.live_tasks.list_rows(head))
    benches = [
        selection.bench for selection in refs.list_benches(catalog, ref_snapshot) if selection.bench
    ]
    section = _SECTION_TEMPLATE.format(
        manifest=MANIFEST_FILENAME,
        summary=markdown.format_summary(tasks, len(catalog.retired_tasks.list_rows(head))),
        benches=markdown.format_benches(benches) if benches else "None is pinned yet.",
        url=hub.url,
        ledger=markdown.format_ledger(workspace.history.list_revisions([ref_snapshot.main])),
    )
    title = markdown.escape_markdown(hub.repository.partition("/")[2])
    hub.card = DatasetCard(
        [_encode_row(task) for task in tasks], partial(dataset_readme.update_readme, title, section)
    )


def _encode_row(task: Assessed) -> bytes:
    """Encode a task as a manifest line.

    Arrow infers a column's type from its first rows, so no value is null or nested. The task's
    metadata is omitted, since even a short value may be its solution.
    """
    text_columns = {
        "task_id": task.task_id,
        "state": task.state,
        "verdict": task.verdict or UNAUDITED,
        "gate": task.gate or UNGATED,
        "stale_verdict": task.stale_verdict,
        "stale_gate": task.stale_gate,
        "shape": task.shape,
        "campaign": task.campaign,
        "pipeline": task.pipeline,
        "labels": to_json(task.labels).decode(),
        "digest": task.digest,
        "harbor_digest": task.harbor_digest,
        "env_id": task.env_id,
    }
    # Arrow rejects the lone surrogates that represent non-UTF-8 bytes.
    row = {
        column: (value or "").encode(errors="backslashreplace").decode()
        for column, value in text_columns.items()
    }
    return msgspec.json.encode(row | {name: getattr(task, name) for name in _COUNT_COLUMNS}) + b"\n"
