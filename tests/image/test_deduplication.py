"""Tests that content shared by images is stored once."""

import importlib.util
import struct

import pytest

from forgestore import DamageError
from forgestore.storage.content import writer
from tests.helpers.common import make_tar
from tests.helpers.images import (
    compute_digest,
    make_docker_archive_files,
    make_image,
    make_image_config,
)
from tests.image.archive_formats import BASE_LAYER, TOP_LAYER, save_and_read_image
from tests.storage.content.support import make_random_bytes, measure_pack_bytes


def add_image(store, layers, **settings):
    path = store.path.parent / "image.tar"
    image = make_image(path, layers, **settings)
    store.image_add(path)
    return image


def make_library_file(index, mtime):
    return f"lib/{index}.so", make_random_bytes(10_000, index)


def make_bytecode_file(index, mtime):
    header = importlib.util.MAGIC_NUMBER + struct.pack("<III", 0, mtime, 1234)
    data = header + b"\xe3" + make_random_bytes(10_000, index)
    return f"lib/__pycache__/{index}.cpython-311.pyc", data


@pytest.mark.parametrize("make_file", [make_library_file, make_bytecode_file])
def test_files_differing_only_in_mtime_are_stored_once(store, make_file):
    first_layer, second_layer = (
        make_tar(dict(make_file(index, mtime) for index in range(50)), mtime)
        for mtime in (1_700_000_000, 1_800_000_000)
    )
    add_image(store, [first_layer])
    initial_size = measure_pack_bytes(store)
    image = add_image(store, [second_layer])
    assert measure_pack_bytes(store) - initial_size < initial_size / 20
    assert save_and_read_image(store, image)[1] == [second_layer]


def test_stored_layer_is_not_split_again(store, monkeypatch):
    add_image(store, [BASE_LAYER])
    split = writer.split_stream
    calls = []
    monkeypatch.setattr(
        writer, "split_stream", lambda *arguments: calls.append(1) or split(*arguments)
    )
    image = add_image(store, [BASE_LAYER, TOP_LAYER, TOP_LAYER])
    assert len(calls) == 1
    assert save_and_read_image(store, image)[1] == [BASE_LAYER, TOP_LAYER, TOP_LAYER]


def test_tampered_copy_of_stored_layer_is_rejected(store, tmp_path):
    image = add_image(store, [BASE_LAYER])
    tampered_files = {
        f"{compute_digest(BASE_LAYER)[7:]}/layer.tar": BASE_LAYER.replace(b"one\n", b"two\n")
    }
    (tmp_path / "tampered.tar").write_bytes(
        make_tar(make_docker_archive_files([BASE_LAYER, TOP_LAYER]) | tampered_files)
    )
    with pytest.raises(DamageError, match=compute_digest(BASE_LAYER)):
        store.image_add(tmp_path / "tampered.tar")
    assert [stored_image.id for stored_image in store.image_ls()] == [image]


def test_image_ls_reports_total_and_unique_sizes(store):
    shared_files = {"shared": make_random_bytes(300_000)}
    layers_by_unique_size = {
        100_000: [BASE_LAYER, make_tar(shared_files | {"own": make_random_bytes(100_000, 3)})],
        200_000: [
            BASE_LAYER,
            make_tar(shared_files | {"own": make_random_bytes(200_000, 4)}, mtime=1),
        ],
        0: [BASE_LAYER],
    }
    image_ids = {
        unique_size: add_image(store, layers)
        for unique_size, layers in layers_by_unique_size.items()
    }
    images_by_id = {image.id: image for image in store.image_ls()}
    for unique_size, layers in layers_by_unique_size.items():
        image = images_by_id[image_ids[unique_size]]
        assert image.layers == list(map(compute_digest, layers))
        assert image.size == len(make_image_config(layers)) + sum(map(len, layers))
        assert unique_size < image.unique < unique_size + 15_000
