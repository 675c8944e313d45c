"""Tests that images round-trip unchanged through a real engine."""

from pathlib import Path

import pytest

from forgestore import DamageError, Store, verify_folder
from tests.helpers.common import make_tar, make_task, run_cli, run_cli_json
from tests.helpers.container_tools import make_shell_layer
from tests.helpers.images import compute_digest, make_image
from tests.image.archive_formats import BASE_LAYER, TOP_LAYER, get_frozen_name
from tests.storage.content.support import make_random_bytes

OTHER_LAYER = make_tar({"other": b"file"})
EMPTY_LAYER = bytes(1024)


def add_image(store, layers, tags=()):
    image = make_image(store.path.parent / "image.tar", layers, tags)
    store.image_add(store.path.parent / "image.tar")
    return image


def test_image_round_trips_through_remote_and_runs(docker, store, tmp_path):
    layers = [make_shell_layer(), make_tar({"word": b"pinned"})]
    docker.load_image(layers, ["localhost/app:1"], Cmd=["/bin/cat", "/word"])
    original_details = docker.inspect_image("localhost/app:1")
    store.image_add("docker:localhost/app:1")
    assert docker.list_tags() == {"localhost/app:1": original_details["Id"]}
    store.push(tmp_path / "remote")
    docker.remove_all()
    assert not docker.list_image_ids()

    clone = Store.clone(tmp_path / "remote", tmp_path / "second")
    [load_result] = clone.image_load("localhost/app:1")
    loaded_details = docker.inspect_image(load_result.name)
    assert docker.list_tags() == {get_frozen_name(original_details["Id"]): original_details["Id"]}
    assert (loaded_details["Config"], loaded_details["RootFS"]) == (
        original_details["Config"],
        original_details["RootFS"],
    )
    assert docker.run_container(load_result.name) == "pinned"


@pytest.mark.parametrize(
    ("engine_layers", "layers", "expected_sent"),
    [
        ([OTHER_LAYER], [BASE_LAYER, TOP_LAYER], 2),
        ([BASE_LAYER], [BASE_LAYER, TOP_LAYER], 1),
        ([BASE_LAYER, OTHER_LAYER], [BASE_LAYER, TOP_LAYER], 1),
        ([BASE_LAYER, TOP_LAYER, OTHER_LAYER], [BASE_LAYER, TOP_LAYER], 0),
        ([OTHER_LAYER, BASE_LAYER], [BASE_LAYER, TOP_LAYER], 2),
        ([OTHER_LAYER], [BASE_LAYER, TOP_LAYER, BASE_LAYER], 2),
        ([BASE_LAYER, TOP_LAYER], [BASE_LAYER, TOP_LAYER, BASE_LAYER], 1),
        ([OTHER_LAYER], [EMPTY_LAYER, BASE_LAYER, EMPTY_LAYER, EMPTY_LAYER], 2),
        ([OTHER_LAYER], [BASE_LAYER, b""], 2),
        ([OTHER_LAYER], [], 0),
    ],
    ids=[
        *("unrelated", "base", "sibling", "child", "another chain"),
        *("repeated", "repeated above", "empty", "no bytes", "no layers"),
    ],
)
def test_load_sends_only_missing_layers(docker, store, engine_layers, layers, expected_sent):
    docker.load_image(engine_layers, ["localhost/held:1"])
    image = add_image(store, layers)
    [first_result] = store.image_load(image)
    [second_result] = store.image_load(image)
    assert (first_result.sent, first_result.layers, second_result.bytes) == (
        expected_sent,
        len(layers),
        0,
    )
    details = docker.inspect_image(first_result.name)
    assert (details["Id"], details["RootFS"].get("Layers", [])) == (
        image,
        list(map(compute_digest, layers)),
    )
    assert store.verify(images=True).problems == []


@pytest.mark.parametrize(
    "layers", [[OTHER_LAYER], [BASE_LAYER]], ids=["other layers", "other config"]
)
def test_load_reassigns_only_frozen_name(docker, store, layers):
    image = add_image(store, [BASE_LAYER], ["localhost/app:1"])
    docker.load_image(layers, ["localhost/app:1", get_frozen_name(image)], User="other")
    original_tags = docker.list_tags()
    store.image_load(image)
    assert original_tags["localhost/app:1"] != image
    assert docker.list_tags() == original_tags | {get_frozen_name(image): image}


@pytest.fixture
def corrupt_image(store):
    image = add_image(store, [BASE_LAYER, make_tar({"large": make_random_bytes(3_000_000)})])
    pack = max((store.path / "packs").iterdir(), key=lambda path: path.stat().st_size)
    data = bytearray(pack.read_bytes())
    data[len(data) // 2] ^= 1
    pack.chmod(0o644)
    pack.write_bytes(data)
    return image


def test_load_of_corrupt_image_leaves_engine_empty(docker, store, corrupt_image):
    run_cli("--store", store.path, "image", "load", corrupt_image, status=3)
    assert not docker.list_image_ids()


def test_save_of_corrupt_image_writes_nothing(store, corrupt_image, tmp_path):
    output_directory = tmp_path / "out"
    output_directory.mkdir()
    (output_directory / "old.tar").write_bytes(b"old")
    for name in ("old.tar", "new.tar"):
        with pytest.raises(DamageError):
            store.image_save(corrupt_image, output_directory / name)
    files = {path.name: path.read_bytes() for path in output_directory.iterdir()}
    assert files == {"old.tar": b"old"}


@pytest.fixture
def image_name(store, tmp_path):
    """The image name of a frozen task, which is checked out to `out`."""
    image = add_image(store, [BASE_LAYER, make_tar({"word": b"pinned"})])
    store.add(make_task(tmp_path / "task"), image=image)
    store.checkout("main", tmp_path / "out")
    return get_frozen_name(image)


def test_checkout_loads_only_its_images_and_only_on_request(docker, store, image_name, tmp_path):
    add_image(store, [OTHER_LAYER])
    command = "--store", store.path, "checkout", "main", tmp_path / "out"
    assert run_cli_json(*command)["unloaded"] == [image_name]
    assert not docker.list_image_ids()
    assert run_cli_json(*command, "--load")["loaded"] == [image_name]
    assert list(docker.list_tags()) == [image_name]
    assert run_cli_json("verify", tmp_path / "out", "--images")["ok"]


def remove_image(docker, name):
    docker("rmi", name)


def retag_image(docker, name):
    docker.load_image([OTHER_LAYER], [name])


def modify_layer_file(docker, name):
    directory = docker.inspect_image(name)["GraphDriver"]["Data"]["UpperDir"]
    Path(directory, "word").write_bytes(b"forged")


@pytest.mark.parametrize(
    ("tamper", "reason"),
    [
        (remove_image, "not loaded"),
        (retag_image, "different image"),
        (modify_layer_file, "corrupt in the engine"),
    ],
)
def test_verify_detects_changes_in_engine(docker, store, image_name, tmp_path, tamper, reason):
    store.image_load(image_name)
    tamper(docker, image_name)
    assert verify_folder(tmp_path / "out").ok
    [problem] = run_cli_json("verify", tmp_path / "out", "--images", status=3)["problems"]
    assert problem["path"] == image_name
    assert reason in problem["reason"]
