"""Tests that every archive format yields the same image."""

import json

import pytest
import zstandard

from forgestore import ForgestoreError, Store
from tests.helpers.common import make_tar, run_cli_json
from tests.helpers.images import (
    compute_digest,
    make_docker_archive_files,
    make_image,
    make_image_config,
)
from tests.image import archive_formats
from tests.image.archive_formats import (
    BASE_LAYER,
    IMAGE_ID,
    LAYERS,
    TAG,
    TOP_LAYER,
    compress_gzip,
    make_legacy_docker_archive,
    make_two_member_compressor,
    save_and_read_image,
)

ARCHIVE_FACTORIES = {
    "Docker before 25": make_legacy_docker_archive,
    "a repeated layer as a link": archive_formats.make_linked_layers_archive,
    "Docker 25": archive_formats.make_docker_25_archive,
    "containerd": archive_formats.make_containerd_archive,
    "OCI": lambda: make_tar(archive_formats.make_oci_files()),
    "OCI below ./": lambda: make_tar(
        {f"./{name}": data for name, data in archive_formats.make_oci_files().items()}
    ),
    "gzip layers": lambda: make_tar(archive_formats.make_oci_files(compress_gzip)),
    "multi-member gzip layers": lambda: make_tar(
        archive_formats.make_oci_files(make_two_member_compressor(compress_gzip))
    ),
    "zstd layers": lambda: make_tar(
        archive_formats.make_oci_files(make_two_member_compressor(zstandard.compress))
    ),
    "gzip": lambda: compress_gzip(make_legacy_docker_archive()),
    "multi-member gzip": lambda: make_two_member_compressor(compress_gzip)(
        make_legacy_docker_archive()
    ),
    "zstd": lambda: zstandard.compress(make_legacy_docker_archive()),
    "multi-frame zstd": lambda: make_two_member_compressor(zstandard.compress)(
        make_legacy_docker_archive()
    ),
    "pzstd": lambda: archive_formats.compress_like_pzstd(make_legacy_docker_archive()),
    "gzip layers in zstd": lambda: zstandard.compress(archive_formats.make_containerd_archive()),
}


@pytest.fixture
def archive_path(tmp_path):
    return tmp_path / "image.tar"


def assert_image_is_stored(store):
    assert [(image.id, image.tags) for image in store.image_ls()] == [(IMAGE_ID, [TAG])]
    assert save_and_read_image(store, TAG) == (make_image_config(LAYERS), LAYERS)
    assert store.verify().ok


@pytest.mark.parametrize("format_name", ARCHIVE_FACTORIES)
def test_archive_yields_config_layers_and_tag(store, archive_path, format_name):
    archive_path.write_bytes(ARCHIVE_FACTORIES[format_name]())
    store.image_add(archive_path)
    assert_image_is_stored(store)


@pytest.mark.parametrize(
    "files",
    [archive_formats.make_oci_files(compress_gzip), make_docker_archive_files(LAYERS, [TAG])],
)
def test_directory_is_read_like_archive(store, tmp_path, files):
    store.image_add(archive_formats.write_directory(tmp_path / "layout", files))
    assert_image_is_stored(store)


@pytest.mark.parametrize("format_name", ["Docker 25", "gzip", "zstd"])
@pytest.mark.parametrize("selection", [slice(1), slice(None)], ids=["first", "all"])
def test_parts_are_read_as_one_archive(store, tmp_path, format_name, selection):
    store.image_add(
        archive_formats.write_parts(tmp_path, ARCHIVE_FACTORIES[format_name](), 12)[selection]
    )
    assert_image_is_stored(store)


def test_all_formats_yield_one_image_and_add_is_idempotent(store, tmp_path, forced_process_pool):
    directory = archive_formats.write_directory(
        tmp_path / "all", {name: make_archive() for name, make_archive in ARCHIVE_FACTORIES.items()}
    )
    first_result = store.image_add(sorted(directory.iterdir()))
    assert_image_is_stored(store)
    assert store.image_add(sorted(directory.iterdir())).revision == first_result.revision


def test_platforms_omitted_by_containerd_are_reported(store, archive_path):
    archive_path.write_bytes(archive_formats.make_containerd_archive())
    notes = " ".join(map(str, store.image_add(archive_path).notes))
    assert "linux/s390x" in notes
    assert "linux/arm64" in notes


@pytest.mark.parametrize("layers", [[], [b""], [bytes(1024)], [BASE_LAYER + b"junk"]], ids=range(4))
def test_untagged_image_with_unusual_layers_round_trips(store, archive_path, layers):
    image = make_image(archive_path, layers)
    [added_image] = run_cli_json("--store", store.path, "image", "add", archive_path)["images"]
    assert (added_image["id"], added_image["source_id"], added_image["tags"]) == (image, image, [])
    assert save_and_read_image(store, image[7:19]) == (make_image_config(layers), layers)


def test_each_image_in_archive_keeps_its_tags(store, archive_path):
    first_files = make_docker_archive_files([BASE_LAYER], ["one:1", "one:2"])
    second_files = make_docker_archive_files([BASE_LAYER, TOP_LAYER], ["two:1"])
    entries = json.loads(first_files["manifest.json"]) + json.loads(second_files["manifest.json"])
    archive_path.write_bytes(
        make_tar(first_files | second_files | {"manifest.json": json.dumps(entries).encode()})
    )
    store.image_add(archive_path)
    assert {image.id: image.tags for image in store.image_ls()} == {
        compute_digest(make_image_config([BASE_LAYER])): ["one:1", "one:2"],
        compute_digest(make_image_config([BASE_LAYER, TOP_LAYER])): ["two:1"],
    }


@pytest.fixture
def multi_platform_archive(archive_path):
    layout = archive_formats.OciLayoutBuilder()
    index = layout.add_index(layout.add_image([TOP_LAYER], "arm64"), layout.add_image([BASE_LAYER]))
    archive_path.write_bytes(make_tar(layout.build_files(index)))
    return archive_path


@pytest.mark.parametrize(
    ("platform", "expected"),
    [
        (None, {"linux/amd64": [TAG], "linux/arm64": []}),
        ("linux/amd64", {"linux/amd64": [TAG]}),
        ("linux/arm64", {"linux/arm64": [TAG]}),
    ],
)
def test_tag_is_assigned_to_amd64_or_requested_platform(
    store, multi_platform_archive, platform, expected
):
    store.image_add(multi_platform_archive, platform=platform)
    assert {image.platform: image.tags for image in store.image_ls()} == expected


def test_missing_platform_is_rejected(store, multi_platform_archive):
    with pytest.raises(ForgestoreError, match=r"no complete image for linux/arm\b"):
        store.image_add(multi_platform_archive, platform="linux/arm")


def test_bare_oci_reference_is_not_treated_as_repository(store, archive_path):
    layout = archive_formats.OciLayoutBuilder()
    entry = layout.add_image(LAYERS) | {
        "annotations": {"org.opencontainers.image.ref.name": "latest"}
    }
    index = json.dumps({"manifests": [entry]}).encode()
    archive_path.write_bytes(make_tar(layout.files | {"index.json": index}))
    assert "latest:latest" not in store.image_add(archive_path).images[0].tags


def test_saved_archive_is_deterministic_and_can_be_added(tmp_path, archive_path):
    digests = set()
    for index, format_name in enumerate(["Docker before 25", "containerd", "zstd layers", None]):
        if format_name:
            archive_path.write_bytes(ARCHIVE_FACTORIES[format_name]())
        store = Store.init(tmp_path / str(index))
        store.image_add(archive_path)
        size = store.image_save(IMAGE_ID, archive_path).bytes
        assert size == archive_path.stat().st_size
        digests.add(compute_digest(archive_path.read_bytes()))
    assert len(digests) == 1
