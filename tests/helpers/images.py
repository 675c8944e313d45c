"""Build small image archives, independently of the code under test."""

import hashlib
import json

from tests.helpers.common import make_tar


def compute_digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def make_image_config(layers, architecture="amd64", **settings):
    """Return the config of an image whose `layers` are the given tars."""
    rootfs = {"type": "layers", "diff_ids": [compute_digest(layer) for layer in layers]}
    config = {"architecture": architecture, "os": "linux", "config": settings, "rootfs": rootfs}
    return json.dumps(config).encode()


def make_docker_archive_files(layers, tags=(), **settings):
    """Return the files of an image archive in the format of Docker before version 25."""
    config = make_image_config(layers, **settings)
    name = f"{compute_digest(config)[7:]}.json"
    paths = [f"{compute_digest(layer)[7:]}/layer.tar" for layer in layers]
    manifest = [{"Config": name, "RepoTags": list(tags) or None, "Layers": paths}]
    files = dict(zip(paths, layers, strict=True))
    return files | {name: config, "manifest.json": json.dumps(manifest).encode()}


def make_image(path, layers, tags=(), **settings):
    """Write an image archive to `path`, and return the image id."""
    path.write_bytes(make_tar(make_docker_archive_files(layers, tags, **settings)))
    return compute_digest(make_image_config(layers, **settings))
