"""Scenarios for fault injection: each write command with its initial state.

A scenario sets up the directory `root` and returns its command as a function. Every write command
needs a scenario. The store is `root/store`, the remote is `root/remote`, and the output directory
is `root/out`.
"""

import contextlib
import json
import shutil
from functools import partial

from forgestore import Store, checkout_from, seal_target
from tests.formats.taskforge import TaskforgeBuilder
from tests.formats.test_swebenchv2 import make_pull_request, write_extraction
from tests.helpers.common import make_tar, make_task, run_git
from tests.helpers.images import make_image
from tests.invariants.task_factory import make_random_bytes
from tests.leaks.policy.support import LeakTaskFactory, make_root_templates

SCENARIOS = {}
"""Maps each scenario to the name of the command that it covers."""


def register_scenario(command):
    def add_to_registry(function):
        SCENARIOS[function] = command
        return function

    return add_to_registry


def _make_source_task(root, name):
    """Create a task outside `root`, because `root` is copied for each trial."""
    tar = make_tar({"a": make_random_bytes(name, 9000), "b": make_random_bytes("shared", 9000)})
    return make_task(root.parent / "sources" / name, {"environment/tree.tar": tar})


def _make_image_archive(root):
    path = root.parent / "image.tar"
    make_image(
        path,
        [make_tar({name: make_random_bytes(name, 9000)}) for name in ("shared", "top")],
        ["app:1"],
    )
    return path


def _make_task_factory(root):
    return LeakTaskFactory(make_root_templates(root.parent / "roots"), root.parent)


def _make_store(root, *names, directory_name="store"):
    store = Store.init(root / directory_name)
    for name in names:
        store.add(_make_source_task(root, name))
    return store


def _make_existing_output(root, name):
    (root / "out").mkdir()
    (root / "out" / name).write_bytes(b"an earlier version")
    return root / "out" / name


def _make_remote(root):
    upstream = _make_store(root.parent / "upstream", "alpha")
    upstream.pin("v1")
    upstream.push(root / "remote")
    return upstream


@register_scenario("init")
def set_up_init(root):
    return lambda: Store.init(root / "store")


@register_scenario("add")
def set_up_add(root):
    store = _make_store(root, "alpha")
    task = _make_source_task(root, "beta")
    return lambda: store.add(task)


@register_scenario("add")
def set_up_add_with_git_repack(root):
    store = _make_store(root, "alpha")
    task = _make_source_task(root, "beta")
    for index in range(7):
        store.pin(f"v{index}")
    return lambda: store.add(task)


@register_scenario("image add")
def set_up_image_add(root):
    store = _make_store(root, "alpha")
    archive = _make_image_archive(root)
    return lambda: store.image_add(archive)


@register_scenario("add")
def set_up_add_with_image(root):
    store = _make_store(root, "alpha")
    task = _make_source_task(root, "beta")
    archive = _make_image_archive(root)
    return lambda: store.add(task, image=archive)


@register_scenario("add")
def set_up_add_with_seal(root):
    task_factory = _make_task_factory(root)
    store = _make_store(root, "alpha")
    task = task_factory.make_task()
    archive = task_factory.make_image("past")
    return lambda: store.add(task, image=archive)


@register_scenario("audit")
def set_up_audit(root):
    store = _make_store(root, "alpha")
    store.add(_make_task_factory(root).make_unbuilt_task("beta", "past"))
    return store.audit


@register_scenario("image save")
def set_up_image_save(root):
    store = _make_store(root)
    store.image_add(_make_image_archive(root))
    return partial(store.image_save, "app:1", _make_existing_output(root, "app.tar"))


@register_scenario("retire")
def set_up_retire(root):
    store = _make_store(root, "alpha", "beta")
    return lambda: store.retire("alpha", note="flaky")


@register_scenario("retire")
def set_up_retire_with_loose_ref(root):
    store = _make_store(root, "alpha", "beta")
    (store.path / "git/refs/heads/main").write_text(
        run_git(store.path / "git", "rev-parse", "main")
    )
    return lambda: store.retire("alpha", note="flaky")


@register_scenario("pin")
def set_up_pin(root):
    store = _make_store(root, "alpha")
    return lambda: store.pin("v1")


@register_scenario("push")
def set_up_first_push(root):
    store = _make_store(root, "alpha")
    store.pin("v1")
    return lambda: store.push(root / "remote")


@register_scenario("push")
def set_up_incremental_push(root):
    store = _make_store(root, "alpha")
    store.push(root / "remote")
    store.add(_make_source_task(root, "beta"))
    store.pin("v1")
    return lambda: store.push(root / "remote")


@register_scenario("pull")
def set_up_pull_with_merge(root):
    upstream = _make_remote(root)
    store = Store.clone(root / "remote", root / "store")
    store.add(_make_source_task(root, "ours"))
    upstream.add(_make_source_task(root, "theirs"))
    upstream.pin("v2")
    upstream.push(root / "remote")
    return lambda: store.pull(everything=True)


@register_scenario("clone")
def set_up_clone(root):
    _make_remote(root)
    return lambda: Store.clone(root / "remote", root / "store")


@register_scenario("gc")
def set_up_gc(root):
    store = _make_store(root, "alpha", "beta")
    other_store = _make_store(root.parent, "stray", directory_name="other")
    shutil.copytree(other_store.path / "packs", store.path / "packs", dirs_exist_ok=True)
    return store.gc


@register_scenario("checkout")
def set_up_checkout(root):
    store = _make_store(root, "alpha")
    return lambda: store.checkout("main", root / "out")


@register_scenario("checkout")
def set_up_checkout_update(root):
    store = _make_store(root, "alpha")
    store.checkout("main", root / "out")
    store.add(make_task(root.parent / "second" / "alpha"))
    return lambda: store.checkout("main", root / "out")


@register_scenario("checkout")
def set_up_checkout_with_fetch(root):
    _make_remote(root)
    Store.init(root / "store")
    return lambda: checkout_from(root / "remote", "v1", root / "out", store=root / "store")


@register_scenario("checkout")
def set_up_checkout_with_new_store(root):
    _make_remote(root)
    return lambda: checkout_from(root / "remote", "v1", root / "out", store=root / "store")


@register_scenario("restore")
def set_up_restore(root):
    store = _make_store(root, "alpha", "beta")
    store.retire("alpha", note="flaky")
    return lambda: store.restore("alpha")


@register_scenario("pin")
def set_up_pin_with_audit(root):
    store = _make_store(root, "alpha")
    store.add(_make_task_factory(root).make_unbuilt_task("beta", "nowhere"))
    return lambda: store.pin("v1")


@register_scenario("unpin")
def set_up_unpin(root):
    store = _make_store(root, "alpha")
    store.pin("v1")
    return lambda: store.unpin("v1")


@register_scenario("seal")
def set_up_seal(root):
    return partial(
        seal_target,
        _make_task_factory(root).make_image("future"),
        output=_make_existing_output(root, "sealed.tar"),
    )


@register_scenario("runs add")
def set_up_runs_add(root):
    store = _make_store(root, "alpha")
    results_path = root.parent / "night.json"
    results_path.write_text(json.dumps([{"task_id": "alpha", "status": "passed"}]))
    return lambda: store.runs_add(results_path)


@register_scenario("report")
def set_up_report(root):
    return partial(_make_store(root, "alpha").report, _make_existing_output(root, "report.html"))


@register_scenario("import task-forge")
def set_up_import_task_forge(root):
    store = _make_store(root, "alpha")
    taskforge_builder = TaskforgeBuilder(root.parent / "forge")
    taskforge_builder.add_task()
    return lambda: taskforge_builder.import_into(store)


@register_scenario("import swebenchv2")
def set_up_import_swebenchv2(root):
    return partial(
        _make_store(root, "alpha").import_swebenchv2,
        write_extraction(root.parent, make_pull_request(7)),
    )


@register_scenario("export task-forge")
def set_up_export_task_forge(root):
    store = _make_store(root)
    store.add(_make_source_task(root, "alpha"), image=_make_image_archive(root))
    store.pin("v1")
    return lambda: store.export_task_forge(root / "out")


@register_scenario("export harbor")
def set_up_export_harbor(root):
    store = _make_store(root, "alpha")
    store.pin("v1")
    return lambda: store.export_harbor("v1", root / "out")


@register_scenario("config")
def set_up_config(root):
    return partial(_make_store(root, "alpha").config, "user.name", "nightly")


@register_scenario("remote add")
def set_up_remote_add(root):
    return partial(_make_store(root, "alpha").remote_add, "origin", root / "remote")


@register_scenario("remote rm")
def set_up_remote_rm(root):
    store = _make_store(root, "alpha")
    store.remote_add("origin", root / "remote")
    return lambda: store.remotes() and store.remote_rm("origin")


@register_scenario("gc")
def set_up_gc_with_eviction(root):
    store = _make_store(root, "alpha", "beta")
    store.remote_add("origin", root / "remote")
    store.push()
    store.add(_make_source_task(root, "unpushed"))
    return lambda: store.gc(evict=True)


@register_scenario("gc")
def set_up_gc_with_git_repack(root):
    store = _make_store(root, "alpha")
    run_git(store.path / "git", "repack", "-adq", "--write-midx")
    for index in range(4):
        store.pin(f"v{index}")
    return store.gc


def set_up_checkout_in_working_directory(root):
    """Set up an in-place checkout update, which is not atomic and so has separate tests."""
    update_checkout = set_up_checkout_update(root)

    def run_command():
        with contextlib.chdir(root / "out"):
            update_checkout()

    return run_command
