"""Tests for archive interoperability with Docker, skopeo and podman, in both directions."""

import json

import pytest

from tests.helpers.images import compute_digest, make_image, make_image_config
from tests.image.archive_formats import (
    BASE_LAYER,
    IMAGE_ID,
    LAYERS,
    TOP_LAYER,
    get_frozen_name,
    save_and_read_image,
)

IMAGE_NAME = "localhost/app:1"
OTHER_NAME = "localhost/other:1"
DIFF_IDS = list(map(compute_digest, LAYERS))


@pytest.fixture
def source_archive(tmp_path):
    make_image(tmp_path / "original.tar", LAYERS, [IMAGE_NAME])
    return tmp_path / "original.tar"


@pytest.fixture
def saved_archive(store, source_archive, tmp_path):
    store.image_add(source_archive)
    store.image_save(IMAGE_ID, tmp_path / "ours.tar")
    return tmp_path / "ours.tar"


def test_add_reads_multi_image_archive_from_docker(docker, store, tmp_path):
    docker.load_image(LAYERS, [IMAGE_NAME])
    docker.load_image([BASE_LAYER], [OTHER_NAME])
    docker("save", "-o", tmp_path / "written", IMAGE_NAME, OTHER_NAME)
    store.image_add(tmp_path / "written")
    assert save_and_read_image(store, IMAGE_NAME) == (make_image_config(LAYERS), LAYERS)
    assert save_and_read_image(store, OTHER_NAME) == (make_image_config([BASE_LAYER]), [BASE_LAYER])


@pytest.mark.parametrize(
    ("transport", "options"),
    [
        ("docker-archive", []),
        ("oci", []),
        ("oci-archive", []),
        ("oci", ["--dest-compress-format=zstd"]),
        ("oci-archive", ["--dest-compress-format=zstd"]),
    ],
)
def test_add_reads_skopeo_output(skopeo, store, source_archive, tmp_path, transport, options):
    target = f"{transport}:{tmp_path}/written:{IMAGE_NAME}"
    skopeo("copy", *options, f"docker-archive:{source_archive}", target)
    store.image_add(tmp_path / "written")
    assert save_and_read_image(store, IMAGE_NAME) == (
        skopeo("inspect", "--config", "--raw", target).encode(),
        LAYERS,
    )


@pytest.mark.parametrize("format_name", ["docker-archive", "oci-archive", "oci-dir"])
def test_add_reads_podman_output(podman, store, source_archive, tmp_path, format_name):
    podman("load", "-i", source_archive)
    podman("save", "--format", format_name, "-o", tmp_path / "written", IMAGE_NAME)
    store.image_add(tmp_path / "written")
    assert save_and_read_image(store, IMAGE_NAME)[1] == LAYERS


def test_add_reads_multi_image_archive_from_podman(podman, store, source_archive, tmp_path):
    other_id = make_image(tmp_path / "other.tar", [BASE_LAYER, TOP_LAYER], [OTHER_NAME])
    podman("load", "-i", source_archive)
    podman("load", "-i", tmp_path / "other.tar")
    podman("save", "--multi-image-archive", "-o", tmp_path / "written", IMAGE_NAME, OTHER_NAME)
    result = store.image_add(tmp_path / "written")
    assert {image.id: image.tags for image in result.images} == {
        IMAGE_ID: [IMAGE_NAME],
        other_id: [OTHER_NAME],
    }


def test_docker_reads_saved_image(docker, saved_archive):
    docker("load", "-i", saved_archive)
    assert docker.list_tags() == {get_frozen_name(IMAGE_ID): IMAGE_ID}


def test_podman_reads_saved_image(podman, saved_archive):
    podman("load", "-i", saved_archive)
    [details] = json.loads(podman("image", "inspect", get_frozen_name(IMAGE_ID)))
    assert (details["Id"], details["RootFS"]["Layers"]) == (IMAGE_ID[7:], DIFF_IDS)


@pytest.mark.parametrize("transport", ["docker-archive", "oci-archive"])
def test_skopeo_reads_saved_image(skopeo, saved_archive, tmp_path, transport):
    skopeo("copy", f"{transport}:{saved_archive}", f"dir:{tmp_path}/copy")
    manifest = json.loads((tmp_path / "copy/manifest.json").read_text())
    assert manifest["config"]["digest"] == IMAGE_ID
    assert [layer["digest"] for layer in manifest["layers"]] == DIFF_IDS
