"""The `Store` methods that import and export other formats."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from forgestore.api.base import StoreBase, StrPath
from forgestore.base.seal_mode import Mode

if TYPE_CHECKING:
    from forgestore.formats.output import Exported
    from forgestore.operations.ingest.batch import Added


class FormatMethods(StoreBase):
    def import_task_forge(
        self,
        tasks: StrPath,
        *,
        environments: StrPath | None = None,
        note: str | None = None,
        campaign: str | None = None,
        pipeline: str | None = None,
        labels: Mapping[str, str] | None = None,
        prefix: str = "",
        skip_invalid: bool = False,
        seal: Mode = "auto",
        allow_leaks: bool = False,
    ) -> Added:
        """Add a swe-task-forge pool with its images and results, in one revision."""
        from forgestore.formats.taskforge.importer import import_pool
        from forgestore.operations.ingest.batch import IngestOptions

        options = IngestOptions(
            note, campaign, pipeline, labels or {}, prefix, skip_invalid, seal, allow_leaks
        )
        with self._open_workspace(will_commit=True) as workspace:
            environments_directory = None if environments is None else Path(environments)
            return import_pool(workspace, Path(tasks), environments_directory, options)

    def import_swebenchv2(
        self,
        file: StrPath,
        *,
        base: str | None = None,
        note: str | None = None,
        campaign: str | None = None,
        pipeline: str | None = None,
        labels: Mapping[str, str] | None = None,
        prefix: str = "",
        skip_invalid: bool = False,
        seal: Mode = "auto",
        allow_leaks: bool = False,
    ) -> Added:
        """Add each pull request in `file` as a task that builds on the image `base`."""
        from forgestore.formats.swebenchv2.importer import import_file
        from forgestore.operations.ingest.batch import IngestOptions

        options = IngestOptions(
            note, campaign, pipeline, labels or {}, prefix, skip_invalid, seal, allow_leaks
        )
        with self._open_workspace(will_commit=True) as workspace:
            return import_file(workspace, Path(file), base, options)

    def export_task_forge(self, folder: StrPath, *, at: str = "main") -> Exported:
        """Write swe-task-forge's three repositories to the new directory `folder`."""
        from forgestore.formats.taskforge.exporter import export_pool

        with self._open_workspace() as workspace:
            return export_pool(workspace, workspace.resolve_ref(at), Path(folder))

    def export_harbor(
        self, ref: str, folder: StrPath, *, registry: str | None = None, name: str | None = None
    ) -> Exported:
        """Write the tasks of `ref` to the directory `folder`, as a Harbor dataset.

        With `registry`, their images are pushed to that repository and referenced by digest.
        """
        from forgestore.formats.harbor.exporter import export_dataset

        with self._open_workspace() as workspace:
            return export_dataset(
                workspace, workspace.resolve_ref(ref), Path(folder), registry, name
            )
