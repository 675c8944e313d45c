"""Cache each layer's blob digest, to check a registry for it without compressing the layer."""

from contextlib import suppress
from pathlib import Path

from forgestore.base.digest import parse_digest, sha256
from forgestore.base.encoding import from_json, to_json
from forgestore.fs import atomic
from forgestore.image.registry.repository import BlobDescriptor


class BlobCache:
    """A cache of blob descriptors, with one checksummed file for each diff id."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def load_descriptor(self, diff_id: str) -> BlobDescriptor | None:
        with suppress(OSError, ValueError):
            data = self._get_entry_path(diff_id).read_bytes()
            blob = from_json(data.partition(b"\n")[0], BlobDescriptor)
            if data == _encode_entry(diff_id, blob):
                return blob
        return None

    def save_descriptor(self, diff_id: str, blob: BlobDescriptor) -> None:
        with suppress(OSError):
            atomic.make_directory(self._directory)
            entry = _encode_entry(diff_id, blob)
            atomic.write_file(self._get_entry_path(diff_id), [entry], durable=False)

    def _get_entry_path(self, diff_id: str) -> Path:
        return self._directory / parse_digest(diff_id).hex()


def _encode_entry(diff_id: str, blob: BlobDescriptor) -> bytes:
    line = to_json(blob)
    return line + b"\n" + sha256(diff_id.encode() + line).hex().encode()
