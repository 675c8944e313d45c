"""`seal`: seal a directory, tar, image or container without a store."""

import os
import tempfile
from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from forgestore.base.seal_mode import Mode, validate_seal_mode
from forgestore.errors import ForgestoreError, Problem, UsageError, translate_system_errors
from forgestore.fs import atomic
from forgestore.leaks import task_spec
from forgestore.leaks.seal.apply import directory
from forgestore.leaks.seal.plan import Handled, SealPlan
from forgestore.leaks.seal_policy import SealModeSelector
from forgestore.leaks.target import (
    CONTAINER_PREFIX,
    ENGINE_PREFIX,
    ContainerTarget,
    FileSystemTarget,
    TarTarget,
    is_directory_target,
    open_target,
)
from forgestore.leaks.task_spec import TaskSpec

if TYPE_CHECKING:
    from forgestore.image.archive import ImageArchive

type StrPath = str | os.PathLike[str]


class SealedImage(msgspec.Struct, frozen=True):
    """The id of a sealed image, and the id of the image that it was created from."""

    id: str
    source_id: str


class Sealed(msgspec.Struct, frozen=True):
    """The result of sealing a target. If `applied` is false, it lists the planned changes."""

    applied: bool
    repositories: list[Handled]
    images: list[SealedImage]
    notes: list[Problem]


def seal_target(
    target: StrPath,
    *,
    mode: Mode = "auto",
    task: StrPath | None = None,
    in_place: bool = False,
    output: StrPath | None = None,
    tag: str | None = None,
) -> Sealed:
    """Remove git history unreachable from HEAD in a directory, tar, image or `container:NAME`.

    A sealed tar or image is written to the file `output`. Without `output`, an image is loaded into
    the engine as `tag`. A directory or a container is modified only if `in_place` is true.
    """
    name = os.fspath(target)
    mode = validate_seal_mode(mode)
    with translate_system_errors(), tempfile.TemporaryDirectory(prefix="forgestore-") as temp_name:
        _check_destination(name, in_place, output, tag)
        spec = TaskSpec() if task is None else task_spec.read_spec(task)
        temp_directory = Path(temp_name)
        with open_target(name, temp_directory) as source:
            if not isinstance(source, FileSystemTarget):
                return _seal_images(source, spec, mode, temp_directory, output, tag)
            if isinstance(source, TarTarget) and (output is None or tag is not None):
                raise UsageError(f"{name} is a tar, not an image", "use -o without --tag")
            if source.enclosing_checkout:
                message = f"{name} is only part of the checkout {source.enclosing_checkout}"
                raise ForgestoreError(message, "seal the checkout's root directory")
            plan = _seal_file_system(source, spec, mode, temp_directory, output, in_place=in_place)
        return Sealed(in_place or output is not None, plan.repositories, [], plan.notes)


def _seal_file_system(
    target: FileSystemTarget,
    spec: TaskSpec,
    mode: Mode,
    temp_directory: Path,
    output: StrPath | None,
    *,
    in_place: bool,
) -> SealPlan:
    is_local_in_place = in_place and not isinstance(target, ContainerTarget)
    temp_staging = nullcontext(lambda work_tree: atomic.make_temp_path(temp_directory))
    staging = directory.stage_inside_checkouts() if is_local_in_place else temp_staging
    with staging as create_staging_path:
        check_history_leaks = partial(_check_history_leaks, target, temp_directory)
        selector = SealModeSelector(
            target.files,
            target.root,
            target.workdir,
            create_staging_path,
            check_history_leaks,
            target.environment,
        )
        plan = selector.select_modes([spec], mode)[0].require_plan() or SealPlan()
        plan.notes += _report_mode_override(spec, mode)
        if isinstance(target, TarTarget) and output is not None:
            _write_tar(target, plan, Path(output))
        elif isinstance(target, ContainerTarget) and in_place:
            from forgestore.leaks.seal.apply import container

            container.apply_plan(target.engine, target.id, target.files, plan)
        elif in_place:
            directory.apply_plan(plan)
    return plan


def _report_mode_override(spec: TaskSpec, mode: Mode) -> list[Problem]:
    """Return a note if the task overrides `mode`. For `auto`, only `off` counts as an override."""
    if spec.mode in (None, mode) or (mode == "auto" and spec.mode != "off"):
        return []
    return [Problem(spec.task_id, f"overrides the seal mode with `{spec.mode}`")]


def _check_history_leaks(
    target: FileSystemTarget, temp_directory: Path, spec: TaskSpec
) -> bool | None:
    from forgestore.leaks.audit_batch import AuditBatch
    from forgestore.leaks.view_builder import AgentViewBuilder

    batch = AuditBatch(temp_directory)
    view_builder = AgentViewBuilder.from_target(target, temp_directory)
    batch.add_task(spec, view_builder)
    return batch.check_history_leaks(spec, view_builder)


def _check_destination(name: str, in_place: bool, output: StrPath | None, tag: str | None) -> None:
    has_destination = output is not None or tag is not None
    if name.startswith(CONTAINER_PREFIX) or is_directory_target(name):
        if has_destination:
            raise UsageError(f"{name} can only be sealed in place", "use --in-place")
    elif not (name.startswith(ENGINE_PREFIX) or os.path.exists(name)):
        return  # opening the target reports that it does not exist
    elif in_place or not has_destination:
        hint = "use -o FILE, or --tag NAME for an image"
        raise UsageError(f"{name} cannot be sealed in place", hint)
    elif output and os.path.realpath(output) == os.path.realpath(name):
        raise UsageError(f"{name} would be overwritten", "pass a different file to -o")


def _write_tar(target: TarTarget, plan: SealPlan, output: Path) -> None:
    from forgestore.image.compression import write_archive_file
    from forgestore.leaks.seal.apply import tar

    [layer] = target.files.layers
    [members_to_delete] = tar.find_members_to_delete(target.files, plan)
    name_prefix = "./" if layer.members and layer.members[-1].name.startswith("./") else ""
    tar_streams: list[Iterable[bytes]] = [tar.remove_members(layer, members_to_delete)]
    tar_streams += [
        tar.encode_git_dir(target.files, git_dir, name_prefix + git_dir.path[1:])
        for git_dir in plan.staged_git_dirs
    ]
    write_archive_file(output, chain(*tar_streams, [tar.END_OF_ARCHIVE]))


def _seal_images(
    archive: ImageArchive,
    spec: TaskSpec,
    mode: Mode,
    temp_directory: Path,
    output: StrPath | None,
    tag: str | None,
) -> Sealed:
    from forgestore.image import archive_output, names
    from forgestore.image.open_image import ImageOpener
    from forgestore.leaks.image_check import ImageChecker

    if tag is not None and not names.is_valid_tag(tag):
        raise UsageError(f"{tag!r} is not a valid image tag", "use the form app:sealed")
    if tag is not None and len(archive.primary_ids) > 1:
        message = f"--tag requires exactly one image, got {len(archive.primary_ids)}"
        raise UsageError(message, "use -o")
    opener = ImageOpener(temp_directory)
    tagged_images = []
    report = Sealed(True, [], [], list(archive.notes))
    for source in archive.images.values():
        if tag is not None and source.id not in archive.primary_ids:
            continue
        checker = ImageChecker([(opener.open_archived_image(source), [spec])], temp_directory)
        [(image, decision)] = checker.seal_image(0, mode)
        plan = decision.require_plan() or SealPlan()
        if tag:
            tags = [names.normalize_reference(tag) or tag]
        else:
            tags = names.filter_valid_tags(source.aliases)
        tagged_images.append((image, tags))
        report.repositories.extend(plan.repositories)
        report.notes.extend(plan.notes + _report_mode_override(spec, mode))
        report.images.append(SealedImage(image.id, source.id))
    archive_output.write_images(tagged_images, None if output is None else Path(output))
    return report
