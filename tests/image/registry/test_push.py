"""Tests for `image push` against a real registry, with skopeo as the oracle."""

import shutil
import threading
from collections import Counter

import pytest

from forgestore import DamageError, ForgestoreError, Store
from forgestore.operations.images import push
from tests.helpers.common import run_cli, run_cli_json
from tests.helpers.images import compute_digest
from tests.image.registry.support import (
    add_image,
    get_blob_uploads,
    get_manifest_uploads,
    make_random_layer,
    pull_image,
)

BASE_LAYER = make_random_layer("base", 3 << 20)
FIRST_LAYER = make_random_layer("one")
SECOND_LAYER = make_random_layer("two")


def test_pulled_image_has_same_id_and_layers(store, registry):
    layers = [BASE_LAYER, FIRST_LAYER, bytes(1024), FIRST_LAYER]
    image = add_image(store, *layers)
    tag = f"{registry.repository}:v1"
    result = run_cli_json("--store", store.path, "image", "push", image[7:19], tag)
    assert result == {
        "id": image,
        "name": f"{registry.repository}@{result['digest']}",
        "tag": tag,
        "digest": result["digest"],
        "layers": 4,
        "sent": 3,
        "bytes": sum(request.sent_bytes for request in get_blob_uploads(registry)[1:]),
    }
    assert get_manifest_uploads(registry) == registry.log[-1:]
    assert pull_image(registry, result["name"]) == pull_image(registry, tag) == (image, layers)
    second_output = run_cli("--store", store.path, "image", "push", image, tag).stdout
    assert second_output == f"Pushed {tag}, sending 0 of 4 layers (0 B)\n{result['name']}\n"
    assert not list((store.path / "tmp").iterdir())


def test_image_without_layers_round_trips(store, registry):
    image = add_image(store)
    assert pull_image(registry, store.image_push(image, registry.repository).name) == (image, [])


def test_shared_layer_needs_one_request_and_is_not_compressed(store, registry, monkeypatch):
    first_image = add_image(store, BASE_LAYER, FIRST_LAYER)
    second_image = add_image(store, BASE_LAYER, SECOND_LAYER)
    store.image_push(first_image, f"{registry.repository}:1")
    registry.reset_state()
    blobs = []
    compress = push.compress_layer
    monkeypatch.setattr(
        push, "compress_layer", lambda *arguments: blobs.append(compress(*arguments)) or blobs[-1]
    )
    result = store.image_push(second_image, f"{registry.repository}:2")
    assert (result.sent, [result.bytes]) == (1, [blob.size for blob in blobs])
    methods = Counter(request.method for request in registry.log)
    assert methods == {"GET": 1, "HEAD": 3, "POST": 2, "PUT": 3}
    assert pull_image(registry, result.name) == (second_image, [BASE_LAYER, SECOND_LAYER])


def test_push_to_other_repository_sends_all_layers_with_same_digest(store, registry):
    image = add_image(store, FIRST_LAYER, SECOND_LAYER)
    first_result, second_result = (
        store.image_push(image, f"{registry.repository}/{suffix}") for suffix in "ab"
    )
    assert (second_result.sent, second_result.digest) == (2, first_result.digest)


@pytest.mark.parametrize("corruption", ["missing", "swapped", "mixed", "truncated", "unwritable"])
def test_corrupt_blob_cache_does_not_affect_push(store, registry, corruption):
    image = add_image(store, FIRST_LAYER, SECOND_LAYER)
    cache_directory = store.path / "cache/blobs"
    first_result = store.image_push(image, registry.repository)
    first_path, second_path = (
        cache_directory / compute_digest(layer_data)[7:]
        for layer_data in (FIRST_LAYER, SECOND_LAYER)
    )
    if corruption in ("missing", "unwritable"):
        shutil.rmtree(cache_directory)
        if corruption == "unwritable":
            cache_directory.touch()
    else:
        first_entry = first_path.read_bytes()
        second_entry = second_path.read_bytes()
        mixed_entry = second_entry.split(b"\n")[0] + b"\n" + first_entry.split(b"\n")[1]
        entries = {"swapped": second_entry, "mixed": mixed_entry, "truncated": first_entry[:30]}
        first_path.write_bytes(entries[corruption])
    second_result = store.image_push(image, registry.repository)
    assert (second_result.digest, second_result.sent) == (first_result.digest, 0)


def test_layers_are_uploaded_concurrently(store, registry):
    image = add_image(store, FIRST_LAYER, SECOND_LAYER)
    barrier = threading.Barrier(2, timeout=20)

    def wait_for_other_upload(request):
        if request.sent_bytes > 10_000:
            registry.lock.release()
            try:
                barrier.wait()
            finally:
                registry.lock.acquire()

    registry.fault = wait_for_other_upload
    assert store.image_push(image, registry.repository).sent == 2
    assert not barrier.broken


def test_push_from_clone_fetches_missing_layers(store, registry, tmp_path):
    image = add_image(store, FIRST_LAYER, SECOND_LAYER)
    store.push(str(tmp_path / "remote"))
    clone = Store.clone(tmp_path / "remote", tmp_path / "clone")
    result = clone.image_push(image, registry.repository)
    assert pull_image(registry, result.name) == (image, [FIRST_LAYER, SECOND_LAYER])


def test_corrupt_layer_is_never_uploaded(store, registry):
    image = add_image(store, BASE_LAYER, FIRST_LAYER)
    pack = max(store.path.glob("packs/*.pack"), key=lambda path: path.stat().st_size)
    data = bytearray(pack.read_bytes())
    data[len(data) // 2] ^= 1
    pack.chmod(0o644)
    pack.write_bytes(data)
    with pytest.raises(DamageError, match=pack.name):
        store.image_push(image, registry.repository)
    assert not get_manifest_uploads(registry)
    assert all(request.sent_bytes < 100_000 for request in registry.log)
    assert not (store.path / "cache/blobs" / compute_digest(BASE_LAYER)[7:]).exists()


@pytest.mark.parametrize("fault", ["429", "refuse", "500", "cut"])
def test_push_succeeds_when_each_request_fails_once(store, registry, fault):
    image = add_image(store, FIRST_LAYER, SECOND_LAYER)
    seen_requests = set()

    def inject_fault_once(request):
        key = request.method, request.path.rpartition("digest=")[2]
        if key not in seen_requests:
            seen_requests.add(key)
            return fault
        return None

    registry.fault = inject_fault_once
    result = store.image_push(image, registry.repository)
    if fault in ("500", "cut"):  # these faults occur after the upload succeeded
        assert len(get_blob_uploads(registry)) == 3
    registry.reset_state()
    assert result.sent == 2
    assert pull_image(registry, result.name) == (image, [FIRST_LAYER, SECOND_LAYER])


def test_layer_corrupted_in_transit_is_uploaded_again(store, registry):
    image = add_image(store, FIRST_LAYER)
    faults = ["garble"]
    registry.fault = lambda request: (
        faults.pop() if faults and request.sent_bytes > 10_000 else None
    )
    result = store.image_push(image, registry.repository)
    assert len(get_blob_uploads(registry)) == 3
    assert pull_image(registry, result.name) == (image, [FIRST_LAYER])


def test_failed_push_keeps_tag_and_can_resume(store, registry):
    old_image = add_image(store, FIRST_LAYER)
    new_image = add_image(store, FIRST_LAYER, SECOND_LAYER)
    store.image_push(old_image, registry.repository)
    registry.fault = lambda request: "refuse" if request.sent_bytes > 10_000 else None
    with pytest.raises(ForgestoreError, match="returned HTTP 503"):
        store.image_push(new_image, registry.repository)
    registry.reset_state()
    assert pull_image(registry, registry.repository)[0] == old_image
    assert store.image_push(new_image, registry.repository).sent == 1
