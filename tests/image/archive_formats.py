"""Write each archive format and read saved archives, independently of the code under test."""

import gzip
import json
import tarfile

import zstandard

from tests.helpers.common import make_tar
from tests.helpers.images import compute_digest, make_docker_archive_files, make_image_config
from tests.image.layers import make_file, make_layer, make_symlink
from tests.storage.content.support import make_random_bytes

BASE_LAYER = make_tar({"bin/tool": make_random_bytes(20_000, 1), "etc/release": b"one\n"})
TOP_LAYER = make_tar({"app/main.py": make_random_bytes(3_000, 2)})
LAYERS = [BASE_LAYER, TOP_LAYER, BASE_LAYER]
IMAGE_ID = compute_digest(make_image_config(LAYERS))
TAG = "example/app:1"
OCI_MEDIA_TYPE_PREFIX = "application/vnd.oci.image"


def get_frozen_name(image_id):
    return f"localhost/forgestore:{image_id[7:]}"


def get_blob_path(digest):
    return f"blobs/sha256/{digest[7:]}"


def make_two_member_compressor(compress):
    return lambda data: compress(data[:1500]) + compress(data[1500:])


def compress_gzip(data):
    return gzip.compress(data, mtime=0)


def compress_like_pzstd(data):
    return b"\x50\x2a\x4d\x18\x04\0\0\0size" + zstandard.compress(data)


class OciLayoutBuilder:
    """A builder for the files of an OCI layout."""

    def __init__(self):
        self.files = {"oci-layout": b'{"imageLayoutVersion":"1.0.0"}'}

    def add_blob(self, media_type_suffix, value):
        data = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.files[get_blob_path(compute_digest(data))] = data
        return {
            "mediaType": f"{OCI_MEDIA_TYPE_PREFIX}.{media_type_suffix}",
            "digest": compute_digest(data),
            "size": len(data),
        }

    def add_image(self, layers, architecture="amd64", compress=bytes, os="linux"):
        manifest = {
            "schemaVersion": 2,
            "config": self.add_blob("config.v1+json", make_image_config(layers, architecture)),
            "layers": [
                self.add_blob("layer.v1.tar", compress(layer_data)) for layer_data in layers
            ],
        }
        platform = {"os": os, "architecture": architecture}
        return self.add_blob("manifest.v1+json", manifest) | {"platform": platform}

    def add_index(self, *entries):
        return self.add_blob("index.v1+json", {"schemaVersion": 2, "manifests": entries})

    def build_files(self, entry):
        annotations = {
            "io.containerd.image.name": f"docker.io/{TAG}",
            "org.opencontainers.image.ref.name": "1",
        }
        index = {"schemaVersion": 2, "manifests": [entry | {"annotations": annotations}]}
        return self.files | {"index.json": json.dumps(index).encode()}


def make_manifest_file(config, layers, tags=(TAG,)):
    entry = {"Config": config, "RepoTags": tags, "Layers": layers}
    return {"manifest.json": json.dumps([entry]).encode()}


def make_oci_files(compress=bytes, layers=LAYERS):
    layout = OciLayoutBuilder()
    return layout.build_files(layout.add_image(layers, compress=compress))


def make_legacy_docker_archive():
    return make_tar(make_docker_archive_files(LAYERS, [TAG]))


def make_linked_layers_archive():
    manifest = make_manifest_file(
        f"{IMAGE_ID[7:]}.json", ["a/layer.tar", "b/layer.tar", "c/layer.tar"]
    )
    return make_layer(
        make_symlink("c/layer.tar", "../a/layer.tar"),
        make_file("a/layer.tar", BASE_LAYER),
        make_file("b/layer.tar", TOP_LAYER),
        make_file(f"{IMAGE_ID[7:]}.json", make_image_config(LAYERS)),
        make_file("manifest.json", manifest["manifest.json"]),
    )


def make_docker_25_archive():
    paths = [get_blob_path(compute_digest(layer_data)) for layer_data in LAYERS]
    return make_tar(make_oci_files() | make_manifest_file(get_blob_path(IMAGE_ID), paths))


def make_containerd_archive():
    layout = OciLayoutBuilder()
    unpulled_entry = OciLayoutBuilder().add_image([TOP_LAYER], "s390x")
    incomplete_entry = layout.add_image([make_tar({"arm": b"only"}), TOP_LAYER], "arm64")
    del layout.files[get_blob_path(compute_digest(make_tar({"arm": b"only"})))]
    attestation = layout.add_image([b'{"_type": "in-toto"}'], "unknown", os="unknown")
    complete_entry = layout.add_image(LAYERS, compress=compress_gzip)
    files = layout.build_files(
        layout.add_index(unpulled_entry, incomplete_entry, complete_entry, attestation)
    )
    paths = [get_blob_path(compute_digest(compress_gzip(layer_data))) for layer_data in LAYERS]
    return make_tar(files | make_manifest_file(get_blob_path(IMAGE_ID), paths))


def write_directory(directory, files):
    for name, data in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(data)
    return directory


def write_parts(directory, data, part_count):
    part_size = -(-len(data) // part_count)
    paths = [directory / f"image.tar.part{index:02}" for index in range(part_count)]
    for index, path in enumerate(paths):
        path.write_bytes(data[index * part_size : (index + 1) * part_size])
    return paths


def save_and_read_image(store, image):
    """Return the config and the layers from the archive that `image save` writes."""
    path = store.path.parent / "saved.tar"
    store.image_save(image, path)
    with tarfile.open(path) as archive:
        [entry] = json.load(archive.extractfile("manifest.json"))
        config, *layers = (
            archive.extractfile(name).read() for name in [entry["Config"], *entry["Layers"]]
        )
    return config, layers
