"""Tests that git can read and maintain a store's history."""

import hashlib
import json
import subprocess

import pytest

from forgestore import ForgestoreError, Store
from forgestore.storage.history import message
from tests.helpers.common import make_task, run_git, snapshot_directory

TRAILER_INJECTIONS = [
    "x\n\nAction: forged\nRoot: sha256:00",
    "x\nAction: forged",
    "x\rAction: forged",
    "x\u2028Action: forged",
    "\n---\nAction: forged",
    '"quoted"',
    " padded ",
    "nul\0byte",
    "not utf-8 \udcff",
    "-----BEGIN PGP SIGNATURE-----",
]


def run_fsck(git_directory):
    process = subprocess.run(
        ["git", "-C", git_directory, "fsck", "--strict"], capture_output=True, text=True
    )
    return process.returncode, process.stdout + process.stderr


def read_trailers(store, ref):
    text = run_git(store.path / "git", "for-each-ref", "--format=%(trailers:only,unfold)", ref)
    return [tuple(line.split(": ", 1)) for line in text.split("\n") if line]


@pytest.fixture
def populated_store(store, pool, tmp_path):
    """A store with every type of revision and bench, and a remote."""
    store.add(pool, note="first", campaign="spring", pipeline="p1")
    store.pin("all")
    store.pin("some/v1", ["alpha"])
    store.push(tmp_path / "remote")
    clone = Store.clone(tmp_path / "remote", tmp_path / "other")
    clone.add(make_task(tmp_path / "delta"))
    clone.push()
    store.retire("beta", note="flaky")
    store.restore("beta")
    store.retire("gamma", note="easy")
    assert store.pull(tmp_path / "remote").merged
    return store


def test_fsck_reports_no_problems(populated_store, tmp_path):
    assert run_fsck(populated_store.path / "git") == (0, "")
    assert run_fsck(tmp_path / "other" / "git") == (0, "")


def test_repeated_or_rejected_pin_leaves_no_dangling_objects(populated_store):
    populated_store.pin("some/v1", ["alpha"])
    with pytest.raises(ForgestoreError):
        populated_store.pin("some/v1", ["beta"])
    assert run_fsck(populated_store.path / "git") == (0, "")


def test_log_matches_git_rev_list(populated_store):
    rows = run_git(populated_store.path / "git", "rev-list", "--parents", "main").splitlines()
    log = populated_store.log()
    logged_rows = [" ".join([revision.revision, *revision.parents]) for revision in log]
    assert sorted(rows) == sorted(logged_rows)


def test_git_reads_revision_metadata_as_trailers(store, pool):
    store.add(pool, note="first", campaign="spring", pipeline="p1")
    assert dict(read_trailers(store, "refs/heads/main")) == {
        "Action": "add",
        "Tasks": "3",
        "Note": "first",
        "Campaign": "spring",
        "Pipeline": "p1",
        "Root": store.log()[0].root,
        "Format": "1",
    }


def test_git_log_shows_replaced_task_as_one_line_change(store, pool):
    store.add(pool)
    make_task(pool / "beta", {"instruction.md": "Anew.\n"})
    store.add(pool)
    lines = run_git(store.path / "git", "log", "-p", "-1").splitlines()
    rows = [
        (line[0], json.loads(line[1:])["task_id"])
        for line in lines
        if line.startswith(("+{", "-{"))
    ]
    assert rows == [("-", "beta"), ("+", "beta")]


def test_bench_is_annotated_tag_on_its_revision(populated_store):
    for bench in populated_store.benches():
        assert run_git(populated_store.path / "git", "cat-file", "-t", bench.name) == "tag\n"
        target = run_git(populated_store.path / "git", "rev-parse", bench.name + "^{}")
        assert target.strip() == bench.revision
        trailers = dict(read_trailers(populated_store, f"refs/tags/{bench.name}"))
        assert trailers["Digest"] == bench.digest


def test_sha256sum_verifies_git_clone_up_to_root(populated_store, tmp_path):
    run_git(tmp_path, "clone", "--no-local", populated_store.path / "git", "clone")
    clone = tmp_path / "clone"
    listed_paths = {clone / "SHA256SUMS"}
    for checksums_file in clone.rglob("SHA256SUMS"):
        subprocess.run(
            ["sha256sum", "--strict", "--quiet", "-c", checksums_file],
            cwd=checksums_file.parent,
            check=True,
        )
        listed_paths |= {
            checksums_file.parent / line[66:] for line in checksums_file.read_text().splitlines()
        }
    assert listed_paths == {clone / name for name in run_git(clone, "ls-files").split()}
    root = hashlib.sha256((clone / "SHA256SUMS").read_bytes()).hexdigest()
    assert dict(read_trailers(populated_store, "refs/heads/main"))["Root"] == f"sha256:{root}"
    assert run_git(clone, "tag").split() == ["all", "some/v1"]


def write_loose_refs(git_directory):
    for row in run_git(git_directory, "show-ref").splitlines():
        target, name = row.split()
        (git_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (git_directory / name).write_text(target + "\n")


@pytest.mark.parametrize(
    "maintenance_command",
    [
        "gc",
        "gc --aggressive --prune=now",
        "pack-refs --all",
        "multi-pack-index write",
        "repack -adb",
        "commit-graph write --reachable",
        "loose refs",
    ],
)
def test_store_works_after_git_maintenance(populated_store, pool, tmp_path, maintenance_command):
    git_directory = populated_store.path / "git"
    populated_store.pin("local")
    initial_state = populated_store.log(), populated_store.benches(), populated_store.ls()
    if maintenance_command == "loose refs":
        write_loose_refs(git_directory)
    else:
        run_git(git_directory, *maintenance_command.split())
    assert (populated_store.log(), populated_store.benches(), populated_store.ls()) == initial_state
    for index in range(10):
        populated_store.add(make_task(tmp_path / f"new{index}"))
    assert run_fsck(git_directory) == (0, "")
    populated_store.unpin("local")
    with pytest.raises(ForgestoreError, match="was pushed"):
        populated_store.unpin("all")
    populated_store.gc()
    populated_store.push(tmp_path / "remote")
    populated_store.checkout("all", tmp_path / "out")
    assert snapshot_directory(tmp_path / "out" / "tasks") == snapshot_directory(pool)
    assert run_git(git_directory, "tag").split() == ["all", "some/v1"]
    assert run_git(git_directory, "rev-parse", "main").strip() == populated_store.log()[0].revision
    assert populated_store.verify().ok


@pytest.mark.parametrize("maintenance_command", ["gc", "multi-pack-index write"])
def test_git_pack_count_is_bounded_over_many_revisions(store, pool, maintenance_command):
    store.add(pool)
    run_git(store.path / "git", *maintenance_command.split())
    for index in range(36):
        store.add(pool / "alpha", labels={"round": str(index)})
    assert len(store.log()) == 37
    assert run_fsck(store.path / "git") == (0, "")
    assert len(list((store.path / "git").glob("objects/pack/*.pack"))) <= 12


@pytest.mark.parametrize("text", TRAILER_INJECTIONS, ids=ascii)
def test_note_campaign_or_pipeline_cannot_inject_trailer(store, pool, text):
    store.add(pool, note=text, campaign=text, pipeline=text)
    parsed_trailers = read_trailers(store, "refs/heads/main")
    keys = " ".join(key for key, _ in parsed_trailers)
    assert keys == "Action Tasks Note Campaign Pipeline Root Format"
    [row] = store.log()
    assert (row.action, row.note, row.campaign, row.pipeline) == ("add", text, text, text)
    assert run_fsck(store.path / "git") == (0, "")


@pytest.mark.parametrize(
    "task_id",
    [
        "Digest: forged",
        "x\n\nSelection: all",
        "---",
        '"quoted"',
        "# ------------------------ >8 ------------------------",
        "-----BEGIN PGP SIGNATURE-----",
        "x -----BEGIN SSH SIGNATURE-----",
    ],
    ids=ascii,
)
def test_task_id_cannot_inject_or_hide_bench_trailers(store, pool, task_id):
    make_task(pool / task_id)
    store.add(pool)
    bench = store.pin("odd", [task_id])
    assert [task.task_id for task in store.ls("odd")] == [task_id]
    parsed_trailers = read_trailers(store, "refs/tags/odd")
    trailer_values = [value for key, value in parsed_trailers if key in ("Selection", "Digest")]
    assert trailer_values == ["listed", bench.digest]


def test_git_contains_no_solution_or_long_metadata(store, tmp_path):
    metadata = (
        f'kind = "short"\nlong = "{"SECRET " * 40}"\npatch = "SECRET\\n+x"\n'
        f'list = ["SECRET\\n"]\n[metadata.inner]\nwhy = "SECRET\\nlines"'
    )
    store.add(make_task(tmp_path / "t", {"solution/solve.sh": "echo SECRET\n"}, metadata))
    command = ["git", "-C", store.path / "git", "cat-file", "--batch-all-objects", "--batch"]
    all_objects = subprocess.run(command, capture_output=True, check=True).stdout
    assert b'"kind":"short"' in all_objects
    assert b"SECRET" not in all_objects


def test_newer_history_format_is_rejected(store, pool, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(message, "FORMAT_VERSION", message.FORMAT_VERSION + 1)
        store.add(pool)
    with pytest.raises(ForgestoreError, match="has format 2") as exc_info:
        store.ls()
    assert exc_info.value.hint == "upgrade forgestore"


def test_newer_store_format_is_rejected(store):
    (store.path / "FORMAT").write_text("forgestore store 2\n")
    with pytest.raises(ForgestoreError, match="has format 2"):
        Store(store.path)


def test_small_revisions_are_stored_as_git_readable_deltas(store, tmp_path):
    for index in range(300):
        make_task(tmp_path / "many" / f"task-{index}")
    store.add(tmp_path / "many")

    def measure_packs():
        return sum(file.stat().st_size for file in store.path.glob("git/objects/pack/*.pack"))

    initial_size = measure_packs()
    for index in range(60):
        store.add(tmp_path / "many" / f"task-{index}", labels={"turn": str(index)})
    assert len(list(store.path.glob("git/objects/pack/*.pack"))) < 10
    store.gc()
    [index_path] = store.path.glob("git/objects/pack/*.idx")
    # Without deltas, each revision takes 5,500 bytes.
    assert measure_packs() - initial_size < 60 * 1500
    assert "chain length = 40" in run_git(store.path / "git", "verify-pack", "-s", index_path)
    run_git(store.path / "git", "fsck", "--full", "--strict")
    assert store.verify().ok
    assert len(store.ls(store.log()[-1].revision)) == 300
