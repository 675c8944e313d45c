"""Helpers that store small images and pull them back with skopeo."""

import gzip
import json
import os
import random
import tempfile
from pathlib import Path

from tests.helpers.common import make_tar
from tests.helpers.container_tools import run_command
from tests.helpers.images import compute_digest, make_image
from tests.image.registry.servers import PASSWORD, USER
from tests.remote.servers import require_program


def write_docker_config(**config):
    path = Path(os.environ["DOCKER_CONFIG"], "config.json")
    path.write_text(json.dumps(config))
    return path


def make_random_layer(name, size=50_000):
    return make_tar({name: random.Random(name).randbytes(size), f"{name}.txt": b"words " * 9000})


def add_image(store, *layers):
    image = make_image(path := store.path.parent / "image.tar", layers)
    store.image_add(path, seal="off")
    return image


def pull_image(proxy, name):
    """Pull `name` with skopeo, bypassing the proxy. Return its id and uncompressed layers."""
    name = name.replace(proxy.host, f"127.0.0.1:{proxy.upstream_port}")
    with tempfile.TemporaryDirectory() as directory:
        options = "--src-tls-verify=false", f"--src-creds={USER}:{PASSWORD}"
        source = f"docker://{name}"
        target = f"dir:{directory}"
        run_command(
            require_program("skopeo"), "--insecure-policy", "copy", *options, source, target
        )
        manifest = json.loads(Path(directory, "manifest.json").read_bytes())
        blobs = [manifest["config"], *manifest["layers"]]
        config, *layers = (Path(directory, blob["digest"][7:]).read_bytes() for blob in blobs)
    assert [blob["size"] for blob in blobs] == list(map(len, [config, *layers]))
    return compute_digest(config), list(map(gzip.decompress, layers))


def get_blob_uploads(proxy):
    return [
        request for request in proxy.log if request.method == "PUT" and "/blobs/" in request.path
    ]


def get_manifest_uploads(proxy):
    return [
        request
        for request in proxy.log
        if request.method == "PUT" and "/manifests/" in request.path
    ]
