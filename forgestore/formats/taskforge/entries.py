"""Index the tasks of a repository or pack: their directories, envelopes and tarballs."""

import codecs
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from forgestore.base.digest import Digest
from forgestore.base.encoding import to_bytes
from forgestore.errors import DamageError, ForgestoreError, Problem
from forgestore.formats.taskforge import manifest, tarball
from forgestore.formats.taskforge.manifest import EnvelopeFields
from forgestore.formats.taskforge.repository import SUMS_FILENAME, DownloadedRepository
from forgestore.formats.taskforge.tarball import DeclaredImage, ImageTarball
from forgestore.operations.checkout.manifest import MANIFEST_FILE, TASKS_DIRECTORY
from forgestore.task.listing import is_task_id

_IMAGES_DIRECTORY = "images"
_IMAGE_FILENAME = "image.json"
_PACKAGE_DIRECTORY = "task"
_README_FILENAME = "README.md"
_DIGEST_SUFFIX = re.compile(r"@([0-9a-f]{12,64})\Z")


@dataclass
class PoolEntry:
    """One task to import.

    `declared_images` describe the task's own image, which is first in `tarballs`. `line` is the
    envelope to store, and `extra_fields` are the fields that a pack adds to it. `checksums` has the
    digests that files outside the package declare for its files.
    """

    fields: EnvelopeFields
    line: bytes | None
    directory: str
    checksums: dict[bytes, Digest] | None = None
    extra_fields: dict[str, object] = field(default_factory=dict)
    declared_images: list[DeclaredImage] = field(default_factory=list)
    tarballs: list[tuple[ImageTarball, list[DeclaredImage]]] = field(default_factory=list)


class PoolIndex:
    """The entries of a pool. `failures` affect one task each; pool-wide errors are raised."""

    def __init__(
        self, tasks: DownloadedRepository, environments: DownloadedRepository | None, prefix: str
    ) -> None:
        self._tasks = tasks
        self._environments = environments
        self._tarballs: dict[tuple[DownloadedRepository, str], ImageTarball] = {}
        self.by_id: dict[str, PoolEntry] = {}
        self.failures: list[ForgestoreError] = []
        self.notes: list[Problem] = []
        directories = {
            name
            for name in tasks.list_directory(TASKS_DIRECTORY)
            if (tasks.root / TASKS_DIRECTORY / name).is_dir()
        }
        if not (tasks.has_path(MANIFEST_FILE) or any(map(self._is_packed, directories))):
            hint = "pass the directory that contains tasks/, or use `forgestore add` for packages"
            message = f"{tasks.root} has no {MANIFEST_FILE}, and is not an offline pack"
            raise ForgestoreError(message, hint)
        has_checksums = tasks.load_checksums("")
        checksummed_paths = self._verify_root_files()
        if tasks.has_path(MANIFEST_FILE):
            envelopes = self._read_manifest()
        else:
            envelopes = {name: (EnvelopeFields(name), None) for name in directories}
        for name in sorted({*envelopes, *directories, *checksummed_paths}):
            task_id = prefix + name
            directory = f"{TASKS_DIRECTORY}/{name}"
            with self._collect_failure():
                if not (is_task_id(name) and is_task_id(task_id)):
                    raise tasks.make_error(MANIFEST_FILE, f"no task can have the id {task_id!r}")
                if name not in directories:
                    raise tasks.make_error(directory, "is listed, but missing")
                if name not in envelopes:
                    raise tasks.make_error(directory, f"has no envelope in {MANIFEST_FILE}")
                entry = PoolEntry(*envelopes[name], directory)
                self._populate_entry(entry, checksummed_paths[name] if has_checksums else None)
                self.by_id[task_id] = entry
        if not (self.by_id or self.failures):
            hint = "check that the download is complete"
            raise ForgestoreError(f"{tasks.root} has no task", hint)
        self.notes += self._report_unused_images(tasks, _IMAGES_DIRECTORY)
        if environments:
            self.notes += self._report_unused_images(environments, "")

    def _report_unused_images(self, source: DownloadedRepository, directory: str) -> list[Problem]:
        names = (name for repository, name in self._tarballs if repository is source)
        used_names = {posixpath.relpath(name, directory or ".").partition("/")[0] for name in names}
        image_names = {
            name.partition(".part")[0]
            for name in source.list_directory(directory)
            if not name.startswith(".")
        }
        used_images = {name.partition(".part")[0] for name in used_names}
        unused_count = len(image_names - used_images - {SUMS_FILENAME, _README_FILENAME})
        reason = f"has images that no task names, which were left out: {unused_count}"
        return [Problem(str(source.root / directory), reason)] if unused_count else []

    @contextmanager
    def _collect_failure(self) -> Iterator[None]:
        try:
            yield
        except ForgestoreError as error:
            self.failures.append(error)

    def _is_packed(self, name: str) -> bool:
        directory = f"{TASKS_DIRECTORY}/{name}"
        has_package_directory = self._tasks.has_path(f"{directory}/{_PACKAGE_DIRECTORY}")
        return has_package_directory and not self._tasks.has_path(f"{directory}/task.toml")

    def _verify_root_files(self) -> dict[str, list[str]]:
        """Verify the files outside tasks and images. Return each task's checksummed paths."""
        tasks = self._tasks
        checksummed_paths = defaultdict[str, list[str]](list)
        has_root_files = tasks.has_path(SUMS_FILENAME) and tasks.has_path(MANIFEST_FILE)
        if has_root_files and MANIFEST_FILE not in tasks.checksums:
            raise tasks.make_error(SUMS_FILENAME, f"does not cover {MANIFEST_FILE}", DamageError)
        for name, expected_digest in tasks.checksums.items():
            root_name, *components = name.split("/")
            if root_name == TASKS_DIRECTORY and len(components) > 1:
                checksummed_paths[components[0]].append(name)
            elif name == _README_FILENAME:  # often edited by hand
                if not tasks.has_path(name) or tasks.compute_digest([name]) != expected_digest:
                    reason = f"differs from {SUMS_FILENAME}"
                    self.notes.append(Problem(str(tasks.root / name), reason))
            elif root_name != _IMAGES_DIRECTORY:
                tasks.verify_checksum(name)
        return checksummed_paths

    def _read_manifest(self) -> dict[str, tuple[EnvelopeFields, bytes | None]]:
        envelopes: dict[str, tuple[EnvelopeFields, bytes | None]] = {}
        data = self._tasks.read_file(MANIFEST_FILE)
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise self._tasks.make_error(MANIFEST_FILE, "is UTF-16; save it as UTF-8")
        for line_number, raw_line in enumerate(data.splitlines(), 1):
            with self._collect_failure():
                try:
                    if line := raw_line.removeprefix(codecs.BOM_UTF8).strip():
                        fields = manifest.parse_envelope(line)
                        if envelopes.setdefault(fields.task_id, (fields, line))[1] != line:
                            raise ValueError(f"an earlier line has the id {fields.task_id}")
                except ValueError as error:
                    reason = f"line {line_number} is invalid: {error}"
                    raise self._tasks.make_error(MANIFEST_FILE, reason) from None
        return envelopes

    def _populate_entry(self, entry: PoolEntry, checksummed_paths: list[str] | None) -> None:
        tasks = self._tasks
        fields = entry.fields
        task_directory = entry.directory
        if is_packed := self._is_packed(fields.task_id):
            entry.directory = f"{task_directory}/{_PACKAGE_DIRECTORY}"
            previous_count = len(tasks.checksums)
            checksums_path = f"{task_directory}/{SUMS_FILENAME}"
            if tasks.has_path(checksums_path) and tasks.load_checksums(task_directory):
                loaded_paths = list(tasks.checksums)[previous_count:]
                checksummed_paths = [*(checksummed_paths or ()), *loaded_paths]
        tasks.resolve_path(entry.directory)
        if checksummed_paths is not None:
            prefix = f"{entry.directory}/"
            entry.checksums = {
                to_bytes(path.removeprefix(prefix)): tasks.checksums[path]
                for path in checksummed_paths
                if path.startswith(prefix)
            }
            for path in checksummed_paths:
                if not path.startswith(prefix):
                    tasks.verify_checksum(path)
        try:
            entry.declared_images = list(_iter_declared_images(fields))
        except ValueError as error:
            raise tasks.make_error(task_directory, str(error)) from None
        if is_packed:
            image_tarball = self._find_pack_tarball(entry, f"{task_directory}/{_IMAGE_FILENAME}")
            entry.tarballs = [(image_tarball, entry.declared_images)]
        elif self._environments:
            entry.tarballs = list(self._find_environment_tarballs(entry, self._environments))

    def _find_pack_tarball(self, entry: PoolEntry, name: str) -> ImageTarball:
        tasks = self._tasks
        data = tasks.read_file(name, manifest.MAX_ENVELOPE_BYTES)
        if entry.checksums is not None and name not in tasks.checksums:
            raise tasks.make_error(name, f"is not covered by the {SUMS_FILENAME}", DamageError)
        try:
            fields = manifest.decode_object(data)
        except ValueError as error:
            raise tasks.make_error(name, f"is invalid: {error}") from None
        declared_path = fields.get("base_tarball")
        if not (declared_path and isinstance(declared_path, str)):
            raise tasks.make_error(name, "has no `base_tarball` that names a file")
        entry.extra_fields = {_IMAGE_FILENAME: fields} if len(fields) > 1 else {}
        base_directory = posixpath.dirname(name) if declared_path.startswith("../") else ""
        path = posixpath.normpath(posixpath.join(base_directory, declared_path))
        if path.startswith(("/", "..")):
            raise tasks.make_error(name, f"names {declared_path}, which is outside the pack")
        filename = path.removeprefix(f"{_IMAGES_DIRECTORY}/")
        return self._get_tarball(tasks, f"{_IMAGES_DIRECTORY}/{filename}")

    def _find_environment_tarballs(
        self, entry: PoolEntry, source: DownloadedRepository
    ) -> Iterator[tuple[ImageTarball, list[DeclaredImage]]]:
        fields = entry.fields
        extension = entry.fields.forgestore
        if not (extension or fields.env_id):
            raise self._tasks.make_error(entry.directory, "has no env_id, so its image is unknown")
        images = extension.images if extension else {fields.env_id or "": ""}
        for env_id in sorted(images, key=lambda env_id: env_id != fields.env_id):
            declared_images = entry.declared_images if env_id == fields.env_id else []
            if extension:
                exported_image = DeclaredImage.from_text(images[env_id], "forgestore.images")
                declared_images = [exported_image, *declared_images]
            yield self._get_tarball(source, f"{env_id}/{tarball.TARBALL_FILENAME}"), declared_images

    def _get_tarball(self, repository: DownloadedRepository, name: str) -> ImageTarball:
        return self._tarballs.setdefault((repository, name), ImageTarball(repository, name))


def _iter_declared_images(fields: EnvelopeFields) -> Iterator[DeclaredImage]:
    """Yield the image digests that an envelope declares.

    An exported task's id suffix is ignored: the image may have been sealed or built since.
    """
    if fields.digest:
        yield DeclaredImage.from_text(fields.digest, "environment.digest")
    if (suffix := _DIGEST_SUFFIX.search(fields.task_id)) and not fields.forgestore:
        yield DeclaredImage.from_text(suffix[1], "the id's suffix")
