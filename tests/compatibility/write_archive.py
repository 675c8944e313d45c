"""Archive a small store and a remote in the current format, with their expected contents.

python -m tests.compatibility.write_archive

Run this once for each new format. An existing archive is never overwritten.
"""

import hashlib
import json
import shutil
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

from forgestore import Store
from forgestore.git import pack_format
from forgestore.git.objects import SHA1
from forgestore.storage.layout import FORMAT_VERSION
from tests.git.signing.support import SshKeyPair, write_signers_file
from tests.helpers.common import make_tar, make_task, snapshot_directory
from tests.helpers.images import make_image

SOLUTION_LINES = "".join(
    f"+    total = fold_the_ledger(total, entry_number_{line_number})\n" for line_number in range(6)
)
PATCH = f"--- a/app.py\n+++ b/app.py\n@@ -0,0 +1,6 @@\n{SOLUTION_LINES}"


def describe_store(store):
    """Return the user-visible state of `store`, which later versions must report identically."""
    return {
        "log": [[revision.revision, revision.action, revision.note] for revision in store.log()],
        "benches": {bench.name: [bench.digest, bench.tasks] for bench in store.benches()},
        "tasks": {
            task.task_id: [
                task.digest,
                task.env_id,
                task.verdict,
                task.gate,
                task.solved,
                task.attempted,
                task.labels,
            ]
            for task in store.ls()
        },
        "retired": [task.task_id for task in store.retired()],
        "images": {image.id: image.tags for image in store.image_ls()},
        "reasons": [attempt.reason for attempt in store.show("plain").attempts],
    }


def hash_directory(directory):
    """Return the file type of each path in `directory`, and the SHA-256 of each file."""
    return {
        path: [file_type, hashlib.sha256(data).hexdigest() if isinstance(data, bytes) else data]
        for path, (file_type, data) in snapshot_directory(directory).items()
    }


def _write_source_files():
    """Write compressible input files that exercise each of the store's chunking strategies."""
    lines = b"".join(b"line %d\n" % (line_number % 5000) for line_number in range(70_000))
    pack = b"".join(b"\x65\x81\x82\x03" + lines[start : start + 3000] for start in range(200))
    offsets = range(3004, len(pack), 3004)
    object_ids = [offset.to_bytes(20) for offset in offsets]
    index = pack_format.encode_pack_index(
        pack_format.GitPackIndex(object_ids, offsets, bytes(20)), [0] * len(object_ids), SHA1
    )
    members = {"a.pyc": b"\xa7\r\r\n" + bytes(99), "a.idx": index, "a.pack": pack}
    make_task(Path("pool/plain"), {"naïve name": "", "large": lines}, 'shape = "bugfix"')
    Path("pool/plain/empty").mkdir()
    Path("pool/plain/link").symlink_to("large")
    gate_json = json.dumps({"empty": {"rc": 1, "reward": 0}, "oracle": {"rc": 0, "reward": 1}})
    make_task(
        Path("pool/tree"), {"environment/tree.tar": make_tar(members), "GATE.json": gate_json}
    )
    make_task(Path("pool/old"))
    make_task(Path("frozen"), {"solution/gold.patch": PATCH})
    make_task(Path("theirs"))
    make_task(Path("forge/tasks/imported"))
    envelope = {"schema": "forge-task.v1", "task_id": "imported", "judge": "kept"}
    Path("forge/MANIFEST.jsonl").write_text(json.dumps(envelope))
    make_image(Path("image.tar"), [make_tar({"app.py": b"pass\n" * 5000})], ["app:1"])
    Path("trace.txt").write_text("a trace")
    rows = [
        {"task_id": "plain", "status": "solved", "trace": "trace.txt"},
        {"task_id": "plain", "status": "failed", "attempt": 2, "reason": "a reason"},
    ]
    Path("run.json").write_text(json.dumps(rows))


def _populate_store(key):
    store = key.configure_store(Store.init("store"))
    store.add("pool", note="first", campaign="spring", labels={"split": "train"})
    store.add("frozen", image="image.tar")
    store.pin("whole")
    store.push("./remote")
    clone = key.configure_store(Store.clone("./remote", "other"))
    clone.add("theirs")
    clone.push()
    store.retire("old", note="too easy")
    store.runs_add("run.json", name="night")
    store.pull("./remote", everything=True)
    store.import_task_forge("forge")
    store.pin("listed", ["plain", "frozen"])
    store.push("./remote")
    store.gc()
    return store


def _clear_member_metadata(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main():
    archive_path = Path(__file__).with_name(f"format-{FORMAT_VERSION}.tar.gz").absolute()
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        _write_source_files()
        write_signers_file(Path("allowed_signers"), key := SshKeyPair(Path("signer").absolute()))
        store = _populate_store(key)
        store.checkout("whole", "out")
        expected = {"store": describe_store(store), "whole": hash_directory(Path("out/tasks"))}
        assert hash_directory(Path("pool/plain")) == hash_directory(Path("out/tasks/plain"))
        Path("expected.json").write_text(json.dumps(expected, indent=1))
        Path("store/config.toml").write_text('[user]\nname = "forgestore"\n')
        shutil.rmtree("store/cache")
        with tarfile.open(archive_path, "x:gz") as archive:
            for name in ("store", "remote", "allowed_signers", "expected.json"):
                archive.add(name, filter=_clear_member_metadata)


if __name__ == "__main__":
    main()
