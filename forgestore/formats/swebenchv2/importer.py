"""`import swebenchv2`: generate a package for each pull request, and add them all."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from forgestore.errors import ForgestoreError, NotFoundError, Problem, UsageError
from forgestore.formats.swebenchv2 import changes, package, schema
from forgestore.formats.swebenchv2.schema import Extraction, PullRequest
from forgestore.fs import atomic
from forgestore.image import names
from forgestore.operations.ingest import add
from forgestore.operations.ingest.batch import Added, IngestOptions
from forgestore.operations.workspace import Workspace

DEFAULT_BASE_IMAGE = "python:3.12-slim"


def import_file(
    workspace: Workspace, file: Path, base: str | None, options: IngestOptions
) -> Added:
    base = _resolve_base_image(workspace, DEFAULT_BASE_IMAGE if base is None else base)
    extraction = schema.read_extraction(file)
    if not extraction.prs:
        raise ForgestoreError(f"{file} has no pull request", "check whether the extraction failed")
    with (
        workspace.acquire_write_lock(),
        atomic.create_temp_directory(workspace.temp_directory) as temp_directory,
    ):
        generator = _PackageGenerator(extraction, base, temp_directory)
        for index, record in enumerate(extraction.prs):
            workspace.progress("Converting", index, len(extraction.prs))
            generator.convert_record(f"prs[{index}]", record)
        if generator.problems and not (options.skip_invalid and generator.written_requests):
            hint = "--skip-invalid adds the other pull requests"
            raise ForgestoreError(f"nothing was added from {file}", hint, generator.problems)
        result = add.add_packages(workspace, [temp_directory], options)
    return msgspec.structs.replace(
        result, skipped=generator.problems + result.skipped, notes=generator.notes + result.notes
    )


def _resolve_base_image(workspace: Workspace, reference: str) -> str:
    """Return the name for a FROM line: a tag unchanged, or the frozen name of a stored id."""
    tag, separator, _ = reference.partition("@")
    is_name = names.is_valid_tag(tag) and (not separator or names.normalize_reference(reference))
    stored_names = workspace.catalog.load_image_names(workspace.get_head())
    if not (is_name and stored_names.find_image_id(reference)):
        with suppress(NotFoundError):
            return names.get_frozen_name(stored_names.resolve_reference(reference))
    if not is_name:
        hint = "give a name like debian:12-slim, or an id that `forgestore image ls` lists"
        raise UsageError(f"{reference!r} is neither an image's name nor a stored image", hint)
    return reference


@dataclass
class _PackageGenerator:
    extraction: Extraction
    base: str
    directory: Path
    written_requests: dict[str, PullRequest] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    notes: list[Problem] = field(default_factory=list)

    def convert_record(self, location: str, record: Any) -> None:
        try:
            request = msgspec.convert(record, PullRequest, strict=False)
            task_id = self.extraction.derive_task_id(request)
            location = f"{location} ({task_id})"
            if task_id not in self.written_requests:
                self._write_package(task_id, request, record)
            elif request == self.written_requests[task_id]:  # pagination can repeat a pull request
                self.notes.append(Problem(location, "occurs twice, and was added once"))
            else:
                raise ValueError("differs from an earlier pull request with the same id")
        except UnicodeEncodeError:
            self.problems.append(Problem(location, "has text that is not valid Unicode"))
        except ValueError as error:
            self.problems.append(Problem(location, str(error)))

    def _write_package(self, task_id: str, request: PullRequest, record: dict[str, Any]) -> None:
        change_set = changes.reconstruct_changes(request.files)
        repository = self.extraction.repository
        files = package.generate_package_files(repository, request, change_set, self.base)
        files["pull_request.json"] = schema.encode_remaining_fields(record)
        for path, data in files.items():
            file = self.directory / task_id / path
            file.parent.mkdir(parents=True, exist_ok=True)
            atomic.write_new_file(file, [data])
            file.chmod(0o755 if path.endswith(".sh") else 0o644)
        self.written_requests[task_id] = request
        self.notes += [
            Problem(f"{task_id}: {filename}", warning)
            for filename, warning in change_set.warnings.items()
        ]
