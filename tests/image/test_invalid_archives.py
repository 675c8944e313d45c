"""Tests that an invalid source raises a clear error and leaves the store unchanged."""

import json
import tarfile
from io import BytesIO

import pytest
import zstandard

from forgestore import DamageError, ForgestoreError
from forgestore.image import compression
from tests.helpers.common import make_tar, run_cli, snapshot_directory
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
    TOP_LAYER,
    compress_gzip,
    get_blob_path,
    make_legacy_docker_archive,
    make_manifest_file,
)
from tests.image.layers import make_file, make_header_without_data, make_layer, make_symlink

TOP_PATH = f"{compute_digest(TOP_LAYER)[7:]}/layer.tar"
CONFIG_PATH = f"{IMAGE_ID[7:]}.json"
VALID_FILES = make_docker_archive_files(LAYERS)
COMPRESSORS = {
    "gzip": compress_gzip,
    "zstd": zstandard.ZstdCompressor(write_checksum=True).compress,
}


def snapshot_store(store):
    """Return the store's files, excluding caches and locks."""
    files = snapshot_directory(store.path).items()
    return {path: entry for path, entry in files if entry[1] and not path.startswith("cache")}


@pytest.fixture
def assert_rejected(store, tmp_path):
    """A function that asserts that adding a source fails, and returns the error."""
    make_image(tmp_path / "earlier.tar", [make_tar({"earlier": b"image"})])
    store.image_add(tmp_path / "earlier.tar")
    original_state = snapshot_store(store)

    def assert_add_fails(source, match=None):
        if isinstance(source, bytes):
            (tmp_path / "bad.tar").write_bytes(source)
            source = tmp_path / "bad.tar"
        with pytest.raises(ForgestoreError, match=match) as exc_info:
            store.image_add(source)
        assert exc_info.value.hint
        assert snapshot_store(store) == original_state
        return exc_info.value

    return assert_add_fails


def omit_file(files, name):
    return {key: data for key, data in files.items() if key != name}


@pytest.mark.parametrize(
    "make_archive", [make_legacy_docker_archive, archive_formats.make_containerd_archive]
)
def test_truncated_archive_is_rejected(assert_rejected, make_archive):
    data = make_archive()
    with tarfile.open(fileobj=BytesIO(data)) as archive:
        header_offsets = [member.offset for member in archive] + [archive.offset]
    lengths = {offset + delta for offset in header_offsets for delta in (0, 100)}
    lengths.update(range(512, header_offsets[-1], 3001))
    for length in sorted(lengths):
        assert_rejected(data[:length], "truncated or corrupt" if length > 512 else "bad.tar")


@pytest.mark.parametrize("compression_name", COMPRESSORS)
def test_truncated_compressed_archive_is_reported_as_truncated(assert_rejected, compression_name):
    data = COMPRESSORS[compression_name](make_legacy_docker_archive())
    for length in [*range(1000, len(data), 1501), len(data) - 9]:
        assert_rejected(data[:length], "truncated or corrupt")


def test_gzip_archive_without_checksum_is_rejected(assert_rejected):
    assert_rejected(COMPRESSORS["gzip"](make_legacy_docker_archive())[:-4], "truncated or corrupt")


@pytest.mark.parametrize("compression_name", COMPRESSORS)
@pytest.mark.parametrize(
    "corrupt", [lambda data: data[:-30], lambda data: data[:200] + b"bad" + data[203:]]
)
def test_corrupt_compressed_layer_is_rejected(assert_rejected, compression_name, corrupt):
    files = archive_formats.make_oci_files(
        lambda data: corrupt(COMPRESSORS[compression_name](data))
    )
    assert_rejected(make_tar(files), "blobs/sha256")


@pytest.mark.parametrize("compress", [bytes, compress_gzip])
@pytest.mark.parametrize(
    ("missing_index", "message"),
    [(0, "part00 is missing"), (2, "part02 is missing"), (4, "truncated or corrupt")],
)
def test_missing_part_is_rejected(assert_rejected, tmp_path, compress, missing_index, message):
    part_paths = archive_formats.write_parts(tmp_path, compress(make_legacy_docker_archive()), 5)
    part_paths.pop(missing_index).unlink()
    assert "part" in assert_rejected(part_paths[0], message).hint


@pytest.mark.parametrize("type_flag", [tarfile.REGTYPE, tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME])
def test_oversized_header_size_is_rejected(assert_rejected, type_flag):
    assert_rejected(
        make_layer(make_file("first"))[:512]
        + make_header_without_data(type_flag, 1 << 60)
        + make_legacy_docker_archive(),
        "truncated or corrupt",
    )


MALFORMED_ARCHIVES = {
    "no layer": (omit_file(VALID_FILES, TOP_PATH), f"{TOP_PATH}: is missing"),
    "no OCI layer": (
        omit_file(archive_formats.make_oci_files(), get_blob_path(compute_digest(TOP_LAYER))),
        "is missing",
    ),
    "no config": (omit_file(VALID_FILES, CONFIG_PATH), f"is missing {CONFIG_PATH}"),
    "no manifest": (omit_file(VALID_FILES, "manifest.json"), "not an image archive"),
    "no image": (VALID_FILES | {"manifest.json": b"[]"}, "no complete image"),
    "no JSON": (VALID_FILES | {"manifest.json": b"[{"}, "is malformed"),
    "no UTF-8": (VALID_FILES | {"manifest.json": b'[{"Config": "\xff"}]'}, "is malformed"),
    "nested JSON": (VALID_FILES | {"manifest.json": b'[{"x":' + b"[" * 100_000}, "is malformed"),
    "too few layers": (VALID_FILES | make_manifest_file(CONFIG_PATH, [TOP_PATH]), "1 layers"),
    "a path as a digest": (
        {"index.json": json.dumps({"manifests": [{"digest": "sha256:../../x"}]}).encode()},
        "is malformed",
    ),
}


@pytest.mark.parametrize("case", MALFORMED_ARCHIVES)
def test_malformed_archive_is_rejected(assert_rejected, case):
    files, message = MALFORMED_ARCHIVES[case]
    assert_rejected(make_tar(files), message)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (VALID_FILES | {TOP_PATH: BASE_LAYER}, f"its config declares {compute_digest(TOP_LAYER)}"),
        (VALID_FILES | {TOP_PATH: b""}, f"its config declares {compute_digest(TOP_LAYER)}"),
        (VALID_FILES | {CONFIG_PATH: make_image_config(LAYERS, User="x")}, "digest in its name"),
        (
            archive_formats.make_oci_files()
            | {get_blob_path(IMAGE_ID): make_image_config(LAYERS, User="x")},
            "digest in its name",
        ),
    ],
    ids=["layer", "emptied layer", "config", "OCI config"],
)
def test_digest_mismatch_raises_damage_error(assert_rejected, files, message):
    assert isinstance(assert_rejected(make_tar(files), message), DamageError)


@pytest.mark.parametrize("compression_name", COMPRESSORS)
@pytest.mark.parametrize("target", ["archive", "layer"])
def test_decompression_bomb_is_rejected(assert_rejected, monkeypatch, compression_name, target):
    monkeypatch.setattr(compression, "BASE_EXPANSION_BYTES", 1 << 20)
    compress = COMPRESSORS[compression_name]
    layers = [make_tar({"zeros": bytes(16 << 20)})]
    if target == "archive":
        assert_rejected(compress(make_tar(make_docker_archive_files(layers))), "decompression bomb")
    else:
        assert_rejected(
            make_tar(archive_formats.make_oci_files(compress, layers)), "decompression bomb"
        )


@pytest.mark.parametrize("path", ["../outside.tar", "a/../../outside.tar", "{}", "link"])
@pytest.mark.parametrize("source_type", ["archive", "directory"])
def test_manifest_cannot_reference_file_outside_archive(
    assert_rejected, tmp_path, source_type, path
):
    outside_path = tmp_path / "outside.tar"
    outside_path.write_bytes(TOP_LAYER)
    manifest = make_manifest_file("c.json", [path.format(outside_path)])
    files = {"c.json": make_image_config([TOP_LAYER])} | manifest
    if source_type == "archive":
        source = make_layer(
            *(make_file(*item) for item in files.items()), make_symlink("link", str(outside_path))
        )
    else:
        source = archive_formats.write_directory(tmp_path / "layout", files)
        (source / "link").symlink_to(outside_path)
    assert_rejected(source)


def test_batch_reports_every_invalid_source_and_adds_none(assert_rejected, tmp_path):
    files = {
        "good": make_legacy_docker_archive(),
        "truncated": make_legacy_docker_archive()[:5000],
        "text": b"hello",
    }
    files["tampered"] = make_tar(VALID_FILES | {TOP_PATH: BASE_LAYER})
    directory = archive_formats.write_directory(tmp_path / "batch", files)
    error = assert_rejected([directory / name for name in [*files, "absent"]])
    reported_names = [name for name in [*files, "absent"] if str(directory / name) in str(error)]
    assert reported_names == ["truncated", "text", "tampered", "absent"]


@pytest.mark.parametrize(
    ("data", "expected_status"),
    [(make_legacy_docker_archive()[:5000], 1), (make_tar(VALID_FILES | {TOP_PATH: BASE_LAYER}), 3)],
    ids=["truncated", "tampered"],
)
def test_exit_status_distinguishes_invalid_input_from_corruption(
    store, tmp_path, data, expected_status
):
    (tmp_path / "bad.tar").write_bytes(data)
    process = run_cli(
        "--store", store.path, "image", "add", tmp_path / "bad.tar", status=expected_status
    )
    assert "bad.tar" in process.stderr


@pytest.mark.parametrize("command", [("add", "docker:app"), ("load", IMAGE_ID)])
def test_unreachable_engine_is_reported_with_hint(store, tmp_path, command):
    make_image(tmp_path / "image.tar", LAYERS)
    store.image_add(tmp_path / "image.tar")
    original_state = snapshot_store(store)
    process = run_cli("--store", store.path, "image", *command, status=1)
    assert "cannot connect to a Docker engine" in process.stderr
    assert "DOCKER_HOST" in process.stderr
    assert snapshot_store(store) == original_state


def test_image_missing_from_engine_is_not_pulled(docker, assert_rejected):
    assert_rejected("docker:localhost/absent:1", "the engine has no image localhost/absent:1")


def test_image_without_base_layer_is_rejected_despite_other_complete_image(assert_rejected):
    layout = archive_formats.OciLayoutBuilder()
    missing_layer = make_tar({"lost": b"layer"})
    entries = [
        layout.add_image(LAYERS),
        layout.add_index(layout.add_image([missing_layer, TOP_LAYER])),
    ]
    del layout.files[get_blob_path(compute_digest(missing_layer))]
    index = json.dumps({"schemaVersion": 2, "manifests": entries}).encode()
    assert_rejected(make_tar(layout.files | {"index.json": index}), "no complete platform")
