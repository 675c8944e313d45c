"""Test that ingest refuses a leak on every attempt and with every combination of options."""

import json

import pytest

from forgestore import ForgestoreError, LeakError
from forgestore.operations.ingest import leak_check, package_reader
from tests.helpers.common import run_git, snapshot_directory
from tests.leaks.policy.support import (
    COPY_PATH,
    NEEDS_ANCESTORS,
    NO_SIGNATURE,
    SOLVED_SOURCE,
    UPLOADED_SOLUTION,
    contains_solution,
    count_commits,
    format_waiver,
    get_verdicts,
)
from tests.leaks.seal.images.test_ingest import read_all_contents

IMAGE_MARKER = "only-the-image-has-this-7c1e"


@pytest.fixture(params=["cold", "warm"])
def stat_cache_state(request, monkeypatch):
    """Parametrize a test with a cold and a warm stat cache, making recent files cacheable."""
    if request.param == "warm":
        monkeypatch.setattr(package_reader, "_TIMESTAMP_RESOLUTION_NS", -1)


def test_add_reports_every_refused_task_and_stores_nothing(store, task_factory, run_cli):
    task_factory.make_task("a")
    task_factory.make_task("b", {"instruction.md": "Anew.\n"})
    task_factory.make_task("breaks", NEEDS_ANCESTORS, settings='seal = "squash"')
    task_factory.make_task("invalid", {"task.toml": "["})
    task_factory.make_task("valid", NO_SIGNATURE)
    initial_snapshot = [snapshot_directory(store.path / name) for name in ("packs", "git")]
    image = task_factory.make_image("copy")
    result = run_cli("add", task_factory.tasks_directory, "--image", image, "--json", status=4)
    problems = json.loads(result.stdout)["problems"]
    refused_tasks = [problem["tasks"] for problem in problems if problem["path"] == COPY_PATH]
    assert refused_tasks == [["a"], ["b"]]
    assert "breaks/tests/test.sh" in result.stderr and "invalid/task.toml" in result.stderr
    assert "--allow-leaks" in result.stderr and len(problems) == 4
    final_snapshot = [snapshot_directory(store.path / name) for name in ("packs", "git")]
    assert final_snapshot == initial_snapshot
    assert not list((store.path / "tmp").iterdir())


def test_skip_invalid_adds_valid_tasks_without_refused_image(store, task_factory, run_cli):
    task_factory.make_task("a")
    task_factory.make_task("b", NO_SIGNATURE, settings='seal = "remove"')
    root = task_factory.copy_root("copy")
    identity_options = "-c", "user.name=a", "-c", "user.email=a@b"
    run_git(root / "repo", *identity_options, "commit", "--amend", "-m", IMAGE_MARKER)
    image = task_factory.make_image(root)
    result = run_cli("add", task_factory.tasks_directory, "--image", image, "--skip-invalid")
    assert f"skipped: {COPY_PATH}" in result.stderr
    assert (get_verdicts(store), len(store.image_ls())) == ({"b": "unproven"}, 1)
    head = run_git(root / "repo", "rev-parse", "HEAD").strip().encode()
    assert not any(
        head in content or bytes.fromhex(head.decode()) in content
        for content in read_all_contents(store.path)
    )
    assert store.log()[0].allowed is None


def test_skip_invalid_fails_if_no_task_remains(task_factory, run_cli):
    image = task_factory.make_image("copy")
    run_cli("add", task_factory.make_task(), "--image", image, "--skip-invalid", status=4)


def test_allow_leaks_is_recorded(store, task_factory, run_cli):
    result = run_cli(
        "add", task_factory.make_task(), "--image", task_factory.make_image("copy"), "--allow-leaks"
    )
    assert COPY_PATH in result.stderr and "Audited: 1 leak" in result.stdout
    assert "add, allowing leaks" in run_cli("log").stdout
    assert "Allowed: leaks" in run_git(store.path / "git", "log", "-1", "main")
    assert get_verdicts(store) == {"a": "leak"}
    store.add(
        task_factory.make_task("b"), image=task_factory.make_image("nowhere"), allow_leaks=True
    )
    assert [revision.allowed for revision in store.log()] == [None, "leaks"]


@pytest.mark.parametrize("root_name", ["future", "past", "copy"])
@pytest.mark.parametrize("is_task_setting", [False, True])
def test_unsealed_image_is_still_audited(task_factory, run_cli, root_name, is_task_setting):
    task = task_factory.make_task(settings='seal = "off"' * is_task_setting)
    image = task_factory.make_image(root_name)
    mode = "auto" if is_task_setting else "off"
    run_cli("add", task, "--image", image, "--seal", mode, status=4)


def test_only_task_setting_allows_later_commits_without_solution(
    store, task_factory, unpack_agent_files
):
    image = task_factory.make_image("future")
    with pytest.raises(LeakError, match="HEAD does not need"):
        store.add(task_factory.make_task("a", NO_SIGNATURE), image=image, seal="off")
    store.add(
        task_factory.make_task("a", NO_SIGNATURE, settings='seal = "off"'),
        image=image,
        seal="squash",
    )
    assert get_verdicts(store) == {"a": "unproven"}
    assert count_commits(unpack_agent_files() / "repo") == 3


def test_refusal_prints_digest_needed_for_waiver(store, task_factory, run_cli):
    image = task_factory.make_image("copy")
    stderr = run_cli("add", task_factory.make_task(), "--image", image, status=4).stderr
    assert format_waiver().split('"')[3] in stderr and "waive = [" in stderr
    store.add(task_factory.make_task(settings=format_waiver()), image=image)
    [finding] = store.show("a").audit.findings
    assert (get_verdicts(store), finding.waived) == ({"a": "clean"}, "a vendored copy")
    assert "a vendored copy" in run_cli("audit").stdout
    assert store.pin("v1", require="clean").leaks == 0


@pytest.mark.parametrize(
    "settings", [format_waiver(path="/opt/old"), format_waiver(text="other bytes")]
)
def test_waiver_with_other_path_or_digest_does_not_apply(store, task_factory, settings):
    with pytest.raises(LeakError):
        store.add(task_factory.make_task(settings=settings), image=task_factory.make_image("copy"))


def test_waiver_does_not_cover_second_copy(store, task_factory):
    with pytest.raises(LeakError) as exc_info:
        store.add(
            task_factory.make_task(settings=format_waiver()),
            image=task_factory.make_image("copy", {"/srv/x.py": SOLVED_SOURCE}),
        )
    assert [problem.path for problem in exc_info.value.problems] == ["/srv/x.py"]


@pytest.mark.parametrize(
    "settings",
    ['waive = ["/opt"]', 'waive = [{path = "/opt"}]', format_waiver().replace("sha256:", "")],
)
def test_check_rejects_malformed_waiver(task_factory, run_cli, settings):
    result = run_cli("check", task_factory.make_task(settings=settings), status=1)
    assert "[metadata.forgestore]" in result.stdout


def test_dry_run_audits_and_stores_nothing(store, task_factory, run_cli):
    initial_snapshot = [snapshot_directory(store.path / name) for name in ("packs", "git")]
    arguments = "add", task_factory.make_task(), "--dry-run", "--image"
    run_cli(*arguments, task_factory.make_image("copy"), status=4)
    assert "1 leak" in run_cli(*arguments, task_factory.make_image("copy"), "--allow-leaks").stdout
    assert "1 clean" in run_cli(*arguments, task_factory.make_image("past")).stdout
    final_snapshot = [snapshot_directory(store.path / name) for name in ("packs", "git")]
    assert final_snapshot == initial_snapshot


@pytest.mark.parametrize("image_name", [None, "app:1"])
@pytest.mark.parametrize("root_name", ["future", "past"])
def test_repeated_add_creates_no_revision(
    store, task_factory, stat_cache_state, root_name, image_name
):
    task = task_factory.make_task(image=image_name)
    image = task_factory.make_image(root_name)
    first_result = store.add(task, image=image)
    store.checkout("main", task_factory.directory / "out")
    for path in task, task_factory.directory / "out/tasks":
        for options in {}, {}, {"image": image}, {"allow_leaks": True}, {"seal": "history"}, {}:
            add_result = store.add(path, **options)
            actual = add_result.revision, add_result.unchanged
            assert actual == (first_result.revision, 1), (path, options)


def test_previously_allowed_leak_is_refused_on_next_add(store, task_factory, stat_cache_state):
    task = task_factory.make_task()
    image = task_factory.make_image("copy")
    first_result = store.add(task, image=image, allow_leaks=True)
    store.checkout("main", task_factory.directory / "out")
    for path in task, task_factory.directory / "out/tasks":
        for options in {}, {"image": image}, {"image": "app:1"}, {"seal": "off"}, {"prefix": "p"}:
            if "prefix" not in options or path != task:  # that would add a new, unbuilt task
                with pytest.raises(LeakError):
                    store.add(path, **options)
        for _ in range(2):
            assert store.add(path, allow_leaks=True).revision == first_result.revision


def test_modified_task_is_audited_again(store, task_factory, stat_cache_state, unpack_agent_files):
    store.add(task_factory.make_task("a", NO_SIGNATURE), image=task_factory.make_image("copy"))
    store.add(task_factory.tasks_directory)
    with pytest.raises(LeakError):
        store.add(task_factory.make_task("a"))
    store.add(task_factory.make_task("a", settings=format_waiver()))
    with pytest.raises(LeakError):
        store.add(task_factory.make_task("a"))


def test_tag_moved_to_leaking_image_is_refused(store, task_factory, stat_cache_state):
    store.image_add(task_factory.make_image("nowhere"))
    for _ in range(2):
        store.add(task_factory.make_task(image="app:1"))
    store.image_add(task_factory.make_image("copy"))
    with pytest.raises(LeakError):
        store.add(task_factory.tasks_directory)


def test_task_modified_during_audit_is_refused(store, task_factory, monkeypatch):
    def ingest_and_modify_task(*arguments, original_function=leak_check.ingest_images):
        original_function(*arguments)
        task_factory.make_task("a")

    monkeypatch.setattr(leak_check, "ingest_images", ingest_and_modify_task)
    with pytest.raises(ForgestoreError, match="changed while it was audited"):
        store.add(task_factory.make_task("a", NO_SIGNATURE), image=task_factory.make_image("copy"))


def test_retired_leaking_task_does_not_block_add(store, task_factory, stat_cache_state):
    store.add(
        task_factory.make_task(image="app:1"),
        image=task_factory.make_image("copy"),
        allow_leaks=True,
    )
    retire_result = store.retire("a", note="it leaks")
    add_result = store.add(task_factory.tasks_directory)
    assert (add_result.revision, add_result.still_retired) == (retire_result.revision, ["a"])


def test_retired_task_adds_no_image(store, task_factory):
    store.add(task_factory.make_task(image="app:1"))
    store.retire("a", note="too easy")
    revision = store.image_add(task_factory.make_image("past")).revision
    assert store.add(task_factory.tasks_directory).revision == revision
    assert len(store.image_ls()) == 1


def test_leak_in_files_uploaded_by_harbor_is_refused(store, task_factory):
    store.image_add(task_factory.make_image("nowhere"))
    with pytest.raises(LeakError) as exc_info:
        store.add(task_factory.make_task("a", UPLOADED_SOLUTION, image="app:1"))
    assert [problem.path for problem in exc_info.value.problems] == ["/repo/notes/ledger.txt"]
    unused_files = {"environment/notes/ledger.txt": SOLVED_SOURCE}
    result = store.add(task_factory.make_task("a", unused_files, image="app:1"))
    assert result.verdicts == {"clean": 1}


SIDECAR_FILES = {"environment/docker-compose.yaml": "services:\n  db:\n    image: other:1\n"}
VERIFIER_TOML = (
    '[verifier]\nenvironment_mode = "separate"\n[verifier.environment]\ndocker_image = "{}"\n'
)


@pytest.mark.parametrize(
    "task_options", [{"files": SIDECAR_FILES}, {"toml": VERIFIER_TOML.format("other:1")}]
)
def test_only_agent_image_is_audited(store, task_factory, unpack_agent_files, task_options):
    store.image_add(
        [task_factory.make_image("past"), task_factory.make_image("copy", tag="other:1")]
    )
    add_result = store.add(task_factory.make_task(image="app:1", **task_options))
    [task] = store.ls()
    assert (task.state, len(task.image_ids), task.verdict) == ("frozen", 2, "clean")
    assert not contains_solution(unpack_agent_files() / "repo")
    second_add_result = store.add(task_factory.tasks_directory)
    assert second_add_result.revision == store.audit().revision == add_result.revision
    with pytest.raises(LeakError):
        store.add(task_factory.tasks_directory, image="other:1")


def test_verifier_can_reference_image_added_with_task(store, task_factory, unpack_agent_files):
    task = task_factory.make_task(image="app:1", toml=VERIFIER_TOML.format("app:1"))
    image = task_factory.make_image("past")
    add_result = store.add(task, image=image)
    states = [(stored_task.state, stored_task.verdict) for stored_task in store.ls()]
    assert states == [("frozen", "clean")]
    assert not contains_solution(unpack_agent_files() / "repo")
    assert store.add(task, image=image).revision == store.add(task).revision == add_result.revision


def test_task_with_missing_sidecar_is_never_clean(store, task_factory):
    with pytest.raises(LeakError):
        store.add(task_factory.make_task("a", SIDECAR_FILES), image=task_factory.make_image("copy"))
    result = store.add(task_factory.tasks_directory, image=task_factory.make_image("nowhere"))
    assert result.verdicts == {"unproven": 1}
    store.image_add(task_factory.make_image("future", tag="other:1"))
    assert store.add(task_factory.tasks_directory).verdicts == {"clean": 1}


def test_worker_processes_produce_same_verdicts(store, task_factory, forced_process_pool):
    store.image_add(
        [task_factory.make_image("past"), task_factory.make_image("copy", tag="other:1")]
    )
    task_factory.make_task("a", image="app:1")
    task_factory.make_task("b", image="other:1")
    task_factory.make_task("c", UPLOADED_SOLUTION, image="app:1")
    store.add(task_factory.tasks_directory, allow_leaks=True)
    assert get_verdicts(store) == {"a": "clean", "b": "leak", "c": "leak"}
