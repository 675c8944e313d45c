"""The `Store` methods for images, and for building, auditing and gating tasks."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from forgestore.api.base import (
    StoreBase,
    Strings,
    StrPath,
    to_id_list,
    to_path_list,
    to_string_list,
)
from forgestore.base.seal_mode import Mode, validate_seal_mode
from forgestore.results.verdicts import Audited

if TYPE_CHECKING:
    from forgestore.image.view import ImageView
    from forgestore.operations.build.run import Built
    from forgestore.operations.gate.run import Gated
    from forgestore.operations.images.export import Loaded, Saved
    from forgestore.operations.images.push import Published
    from forgestore.operations.images.query import Listed
    from forgestore.operations.ingest.images import ImagesAdded


class ImageMethods(StoreBase):
    def image_add(
        self,
        sources: StrPath | Iterable[StrPath],
        *,
        platform: str | None = None,
        seal: Mode = "auto",
        note: str | None = None,
    ) -> ImagesAdded:
        """Seal and store images as one revision.

        Each of `sources` is an archive, an OCI directory or `docker:NAME`.
        """
        from forgestore.operations.ingest.images import add_images

        with self._open_workspace(will_commit=True) as workspace:
            source_names = [os.fspath(source) for source in to_path_list(sources)]
            return add_images(workspace, source_names, platform, validate_seal_mode(seal), note)

    def image_ls(self) -> list[Listed]:
        """Return the stored images, sorted by id."""
        from forgestore.operations.images.query import list_images

        with self._open_workspace() as workspace:
            return list_images(workspace)

    def image_save(self, image: str, file: StrPath) -> Saved:
        """Write an image to `file` as a reproducible archive for Docker, podman and skopeo."""
        from forgestore.operations.images.export import save_image

        with self._open_workspace() as workspace:
            return save_image(workspace, workspace.resolve_image(image), Path(file))

    def image_load(self, images: Strings) -> list[Loaded]:
        """Load images into the engine, as `localhost/forgestore:ID`."""
        from forgestore.operations.images.export import load_images

        with self._open_workspace() as workspace:
            records = [workspace.resolve_image(image) for image in to_string_list(images)]
            return load_images(workspace, records)

    def image_push(self, image: str, reference: str) -> Published:
        """Push an image to an OCI registry as `reference`, skipping blobs that the registry has."""
        from forgestore.operations.images.push import push_image

        with self._open_workspace() as workspace:
            return push_image(workspace, workspace.resolve_image(image), reference)

    def image_view(self, image: str) -> ImageView:
        """Return an image's merged file system, which is read without unpacking."""
        from forgestore.operations.images.query import open_image_view

        with self._open_workspace() as workspace:
            return open_image_view(workspace, workspace.resolve_image(image))

    def build(
        self,
        ids: Strings | None = None,
        *,
        where: Strings = (),
        rebuild: bool = False,
        network: str | None = None,
        seal: Mode = "auto",
        allow_leaks: bool = False,
        jobs: int | None = None,
        ray: str | None = None,
        remote: StrPath | None = None,
    ) -> Built:
        """Build the tasks' missing images, seal and audit them, and freeze the tasks.

        Failures are returned, not raised. The work runs in `jobs` processes, or on the Ray cluster
        at the address `ray`, which exchanges content through `remote`.
        """
        from forgestore.operations.build import run
        from forgestore.operations.jobs import runner

        options = run.BuildOptions(rebuild, network, validate_seal_mode(seal), allow_leaks)
        with self._open_workspace(will_commit=True) as workspace:
            selection = workspace.resolve_ref("main")
            tasks = workspace.select_tasks(selection, to_id_list(ids), to_string_list(where))
            executor_options = runner.ExecutorOptions(jobs, ray, remote)
            return run.build_tasks(workspace, tasks, options, executor_options)

    def audit(
        self,
        ids: Strings | None = None,
        *,
        at: str = "main",
        where: Strings = (),
        ray: str | None = None,
        remote: StrPath | None = None,
    ) -> Audited:
        """Search each agent's environment for its task's solution, and record the verdicts."""
        from forgestore.operations.audit import local

        with self._open_workspace(will_commit=True) as workspace:
            selection = workspace.resolve_ref(at)
            tasks = workspace.select_tasks(selection, to_id_list(ids), to_string_list(where))
            if not tasks or (ray, remote) == (None, None):
                return local.audit_tasks(workspace, selection, tasks)
            from forgestore.operations.audit import distributed
            from forgestore.operations.jobs import runner

            executor_options = runner.ExecutorOptions(None, ray, remote)
            return distributed.audit_tasks(workspace, tasks, executor_options)

    def gate(
        self,
        ids: Strings | None = None,
        *,
        at: str = "main",
        where: Strings = (),
        repeat: int = 1,
        again: bool = False,
        env: Mapping[str, str] | None = None,
        jobs: int | None = None,
        ray: str | None = None,
        remote: StrPath | None = None,
    ) -> Gated:
        """Run each task's empty arm and oracle arm, and record the results.

        `env` contains the values for `${NAME}` in task.toml. The host's environment is never read.
        """
        from forgestore.operations.gate import run
        from forgestore.operations.jobs import runner

        with self._open_workspace(will_commit=True) as workspace:
            selection = workspace.resolve_ref(at)
            tasks = workspace.select_tasks(selection, to_id_list(ids), to_string_list(where))
            executor_options = runner.ExecutorOptions(jobs, ray, remote)
            return run.gate_tasks(
                workspace, tasks, repeat, env or {}, executor_options, again=again
            )

    def logs(self, task_id: str, *, at: str = "main") -> dict[str, str]:
        """Return a task's logs, under the keys `build`, `failed rebuild` and `gate`.

        `failed rebuild` is the log of a rebuild that failed after the last successful build.
        """
        from forgestore.operations.query.show import read_task_logs

        with self._open_workspace() as workspace:
            return read_task_logs(workspace, task_id, at)
