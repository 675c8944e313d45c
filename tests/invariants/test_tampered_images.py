"""Tests that the image records of a remote are verified."""

import pytest

from forgestore import DamageError
from tests.helpers.common import make_tar
from tests.helpers.images import compute_digest, make_image_config
from tests.invariants.malformed_remotes import RemoteBuilder
from tests.invariants.task_factory import make_random_bytes

LAYER = make_tar({"a": make_random_bytes("a", 2000)})
OTHER_LAYER = make_tar({"b": make_random_bytes("b", 2000)})
CONFIG = make_image_config([LAYER])
IMAGE_ID = compute_digest(CONFIG)
ZERO_DIGEST = "sha256:" + "0" * 64


def make_layer_records(*tars, **overrides):
    return [{"diff_id": compute_digest(tar), "size": len(tar)} | overrides for tar in tars]


def make_image_bindings(image_id):
    return [{"slot": "environment", "image": image_id, "inputs": None, "declared": {}}]


TAMPER_CASES = {
    "other layers": ("image", {"layers": make_layer_records(OTHER_LAYER)}),
    "no layers": ("image", {"layers": []}),
    "one layer more": ("image", {"layers": make_layer_records(LAYER, OTHER_LAYER)}),
    "small layer": ("image", {"layers": make_layer_records(LAYER, size=1)}),
    "huge layer": ("image", {"layers": make_layer_records(LAYER, size=1 << 60)}),
    "negative layer": ("image", {"layers": make_layer_records(LAYER, size=-1)}),
    "diff id that is a path": ("image", {"layers": make_layer_records(LAYER, diff_id="../x")}),
    "small config": ("image", {"config_size": 1}),
    "huge config": ("image", {"config_size": 1 << 60}),
    "other platform": ("image", {"platform": "linux/arm64"}),
    "config that is a layer": (
        "spare",
        {"id": compute_digest(OTHER_LAYER), "config_size": len(OTHER_LAYER)},
    ),
    "config that is not there": ("spare", {"id": ZERO_DIGEST}),
    "tag of no image": ("alias", {"image": ZERO_DIGEST}),
    "task on no image": ("task", {"images": make_image_bindings(ZERO_DIGEST)}),
    "task on no base": ("task", {"bases": {"base:1": ZERO_DIGEST}}),
    "environment that the task does not use": ("task", {"env_id": ZERO_DIGEST}),
    "frozen with no image": ("task", {"images": [], "env_id": None}),
}


def write_remote(path, row_name=None, overrides=None):
    remote = RemoteBuilder(path)
    for data in (CONFIG, LAYER, OTHER_LAYER):
        remote.put_object(data)
    image_row = {"id": IMAGE_ID, "source_id": IMAGE_ID, "platform": "linux/amd64"}
    image_row |= {"config_size": len(CONFIG), "layers": make_layer_records(LAYER)}
    rows = {
        "image": image_row,
        "spare": dict(image_row),
        "alias": {"name": "app:1", "image": IMAGE_ID},
        "task": {"state": "frozen", "env_id": IMAGE_ID, "images": make_image_bindings(IMAGE_ID)},
    }
    if row_name:
        rows[row_name] |= overrides
    remote.task_overrides = rows["task"]
    remote.extra_rows = {
        ("images", rows[image_row_name]["id"]): rows[image_row_name]
        for image_row_name in ("spare", "image")
    }
    remote.extra_rows["aliases", "app:1"] = rows["alias"]
    remote.write_remote()
    return path


def test_untampered_image_is_accepted(store, tmp_path):
    store.pull(write_remote(tmp_path / "remote"), everything=True)
    assert store.image_save("app:1", tmp_path / "app.tar").id == store.ls()[0].env_id == IMAGE_ID


@pytest.mark.parametrize("case_name", TAMPER_CASES)
def test_full_pull_rejects_tampered_row_and_updates_no_ref(store, tmp_path, case_name):
    with pytest.raises(DamageError):
        store.pull(write_remote(tmp_path / "remote", *TAMPER_CASES[case_name]), everything=True)
    assert (store.log(), store.image_ls(), store.verify().problems) == ([], [], [])


@pytest.mark.parametrize(
    "case_name", [case_name for case_name in TAMPER_CASES if TAMPER_CASES[case_name][0] == "image"]
)
def test_image_save_rejects_tampered_image(store, tmp_path, case_name):
    store.remote_add("origin", write_remote(tmp_path / "remote", *TAMPER_CASES[case_name]))
    (tmp_path / "out").mkdir()
    with pytest.raises(DamageError):
        store.pull()
        store.image_save("app:1", tmp_path / "out/app.tar")
    assert list((tmp_path / "out").iterdir()) == []
