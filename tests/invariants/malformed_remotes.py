"""Write remotes that are well-formed and have valid checksums, but contain tampered data."""

import tempfile
from collections import Counter
from pathlib import Path

import msgspec

from forgestore import Task
from forgestore.base.digest import format_digest, sha256
from forgestore.base.encoding import to_json
from forgestore.catalog import bench
from forgestore.catalog.table import get_shard_path
from forgestore.git.objects import COMMIT, TAG
from forgestore.git.pack_stream import encode_pack
from forgestore.remote.head import HistoryPack, RemoteHead
from forgestore.remote.remote import Remote
from forgestore.storage.content.frame import compute_key
from forgestore.storage.content.packer import Packer
from forgestore.storage.content.recipe import RecipeBuilder
from forgestore.storage.history.repository import History
from forgestore.storage.history.revision import CommitMetadata
from forgestore.task import listing
from forgestore.task.listing import ListingEntry


class RemoteBuilder:
    """A builder for a remote with one task and the bench v1. Set its fields, then write it."""

    def __init__(self, path):
        self.path = path
        self.entries = []
        self.task_overrides = {}
        self.head_overrides = {}
        self.extra_rows = {}  # rows of other tables, keyed by (table, key)
        self.edit_commit = self.edit_tag = lambda data: data
        self.tag_name = self.ref_name = "v1"
        self._remote = Remote(path)
        self.packer = Packer(lambda pack: pack.write_to(self._remote.files))
        self.add_file(b"instruction.md", b"Solve it.\n")

    def put_object(self, stored_object):
        key = compute_key(stored_object)
        self.packer.add_object(key, stored_object, is_metadata=False)
        return key

    def put_recipe(self, declared_data, part_key, **overrides):
        """Store a recipe that declares `declared_data` but yields the object `part_key`."""
        builder = RecipeBuilder(self.put_object)
        builder.add_part(b"", b"", part_key, len(declared_data), 0)
        recipe = builder.build_recipe(sha256(declared_data), len(declared_data))
        return self.put_object(msgspec.structs.replace(recipe, **overrides))

    def add_file(self, path, data):
        self.add_entry(path, "file", len(data), self.put_object(data))

    def add_entry(self, *fields, **keyword_fields):
        self.entries.append(ListingEntry(*fields, **keyword_fields))

    def write_remote(self):
        entries = sorted(self.entries, key=lambda entry: entry.path)
        images = {binding["image"] for binding in self.task_overrides.get("images", ())}
        images.update(self.task_overrides.get("bases", {}).values())
        fields = {
            "task_id": "alpha",
            "digest": format_digest(listing.compute_task_digest(entries, sorted(images))),
            "harbor_digest": None,
            "listing": format_digest(self.put_object(listing.encode_listing(entries))),
            "state": "unbuilt",
            "env_id": None,
            "files": len(entries),
            "size": 100,
            "campaign": None,
            "pipeline": None,
            "labels": {},
            "metadata": {},
            "long_metadata": (),
            "images": (),
            "lapsed": (),
            "bases": {},
            "source_digest": None,
            "may_leak": False,
        }
        self.packer.close()
        main, tag_id, pack = self._build_history(Task(**fields | self.task_overrides))
        history = [HistoryPack(sha256(pack).hex(), len(pack), main, [tag_id])]
        self._remote.files.put_file(f"history/{history[0].name}.pack", [pack])
        head = {"number": 1, "main": main, "tags": {self.ref_name: tag_id}, "history": history}
        line = to_json(msgspec.to_builtins(RemoteHead(**head)) | self.head_overrides) + b"\n"
        (self.path / "heads").mkdir()
        (self.path / "heads/000000000001").write_bytes(line + sha256(line).hex().encode() + b"\n")

    def _build_history(self, task):
        with tempfile.TemporaryDirectory() as directory:
            History.create_repository(Path(directory))
            history = History(Path(directory), "Someone <someone@localhost>")
            objects = history.objects
            rows = self.extra_rows | {("tasks", task.task_id): task}
            files = {
                f"{table}/{get_shard_path(key)}": to_json(row) + b"\n"
                for (table, key), row in rows.items()
            }
            main = history.stage_revision([], files, CommitMetadata("add", 1))
            main = objects.add_object(COMMIT, self.edit_commit(objects.pending.pop(main).data))
            tag_id = bench.stage_bench(
                history,
                self.tag_name,
                history.read_revision(main),
                [task],
                Counter(),
                selects_all=True,
            )
            tag_id = objects.add_object(TAG, self.edit_tag(objects.pending.pop(tag_id).data))
            return main, tag_id, encode_pack(objects.pending)[0]
