"""An ingest transaction: all of its input is committed as one revision, or none is."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from forgestore.catalog.catalog import CatalogEdit, TaskEntry
from forgestore.catalog.evidence import Audit
from forgestore.catalog.records import EnvelopeRecord
from forgestore.fs import atomic
from forgestore.image.record import ImageAlias, ImageRecord
from forgestore.operations.ingest.commit import commit_changes, deduplicate_gate_runs
from forgestore.operations.ingest.pending_results import PendingResults
from forgestore.operations.workspace import Workspace
from forgestore.storage.content.staging import StagingArea
from forgestore.storage.history.repository import RefSnapshot
from forgestore.storage.history.revision import CommitMetadata


class IngestTransaction:
    """A transaction that commits content, images, audits and results as one revision.

    In a dry run `staging` is None, and nothing is written to the store.
    """

    def __init__(self, workspace: Workspace, exit_stack: ExitStack, *, dry_run: bool) -> None:
        self.workspace = workspace
        self.images: dict[str, ImageRecord] = {}
        self.aliases: dict[str, ImageAlias] = {}
        self.audits: dict[str, Audit] = {}
        self.envelopes: dict[str, EnvelopeRecord] = {}
        self.pending_results = PendingResults()
        self.edit = CatalogEdit()  # what `commit_revision` recorded
        self.replaced_count = 0  # results in `edit` that replaced another
        self.staging = None
        self._exit_stack = exit_stack
        if not dry_run:
            exit_stack.enter_context(workspace.acquire_write_lock())
            temp_directory = atomic.create_temp_directory(workspace.temp_directory)
            directory = exit_stack.enter_context(temp_directory)
            self.staging = StagingArea(workspace.content, directory)

    def create_temp_directory(self) -> AbstractContextManager[Path]:
        parent = self.workspace.temp_directory if self.staging else Path(tempfile.gettempdir())
        return atomic.create_temp_directory(parent)

    def create_transaction_directory(self) -> Path:
        """Create a temporary directory that is deleted when the transaction ends."""
        return self._exit_stack.enter_context(self.create_temp_directory())

    def find_image(self, reference: str) -> ImageRecord | None:
        """Return the ingested or previously stored image whose id or alias is `reference`."""
        catalog = self.workspace.catalog
        head = self.workspace.get_head()
        candidates = self.images | catalog.images.find_rows(head, [reference])
        aliases = catalog.aliases.find_rows(head, [reference]) | self.aliases
        alias = aliases.get(reference)
        image_id = alias.image if alias and reference not in candidates else reference
        return candidates.get(image_id) or catalog.images.find_rows(head, [image_id]).get(image_id)

    def publish_content(self) -> None:
        """Publish the staged content. The caller must block `gc` until a revision references it."""
        if self.staging:
            self.staging.publish_packs()

    def prepare_commit(self) -> RefSnapshot:
        """Publish the content, lock the history until the transaction ends, and return its refs."""
        if self.staging is None:
            return self.workspace.history.read_refs()
        self.publish_content()
        return self._exit_stack.enter_context(self.workspace.history.lock_refs())

    def commit_revision(
        self, ref_snapshot: RefSnapshot, tasks: Mapping[str, TaskEntry], metadata: CommitMetadata
    ) -> str | None:
        """Commit `tasks` with the ingested images, audits and results. Return the new `main`."""
        catalog = self.workspace.catalog
        head = catalog.read_revision(ref_snapshot.main)
        results, self.replaced_count = self.pending_results.find_new_results(catalog, head)
        if self.staging is None:
            return ref_snapshot.main
        changes = CatalogEdit(
            tasks,
            self.images,
            self.aliases,
            self.audits,
            gates=self.pending_results.build_gates(),
            results=results,
            envelopes=self.envelopes,
        )
        main, self.edit = commit_changes(
            catalog, ref_snapshot, changes, metadata, deduplicate_gate_runs
        )
        return main


@contextmanager
def open_transaction(workspace: Workspace, *, dry_run: bool = False) -> Iterator[IngestTransaction]:
    with ExitStack() as exit_stack:
        yield IngestTransaction(workspace, exit_stack, dry_run=dry_run)
