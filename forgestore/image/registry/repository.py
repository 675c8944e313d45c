"""Upload blobs and manifests with the OCI distribution API, retrying each step."""

import io
from itertools import count
from typing import IO

import msgspec

from forgestore.base.digest import format_digest, sha256
from forgestore.base.retry import TransientError, call_with_retry
from forgestore.errors import DamageError
from forgestore.image.registry.connection import RegistryConnection, parse_error_code
from forgestore.image.registry.reference import ImageReference

_MANIFEST_MEDIA_TYPE = "application/vnd.oci.image.manifest.v1+json"
_RETRYABLE_UPLOAD_CODES = ("DIGEST_INVALID", "BLOB_UPLOAD_INVALID", "BLOB_UPLOAD_UNKNOWN")


class BlobDescriptor(msgspec.Struct, frozen=True):
    digest: str
    size: int


class RegistryRepository:
    def __init__(self, reference: ImageReference) -> None:
        self._name = reference.repository
        self._connection = call_with_retry(RegistryConnection, reference)

    def has_blob(self, blob: BlobDescriptor) -> bool:
        return call_with_retry(self._has_resource, f"blobs/{blob.digest}")

    def put_blob(self, blob: BlobDescriptor, file: IO[bytes]) -> bool:
        """Upload `blob` from `file` unless the registry has it. Return whether it was sent."""
        attempt_counter = count()

        def try_upload() -> None:
            # A previous attempt may have succeeded.
            if not next(attempt_counter) or not self._has_resource(f"blobs/{blob.digest}"):
                self._upload_blob(blob, file)

        if self.has_blob(blob):
            return False
        call_with_retry(try_upload)
        return True

    def put_manifest(self, tag: str, manifest: bytes) -> str:
        """Point `tag` at `manifest`, and return the manifest digest, verified in the registry."""
        digest = format_digest(sha256(manifest))
        if reported_digest := call_with_retry(self._upload_manifest, tag, manifest):
            is_stored = reported_digest == digest
        else:  # older API versions need not return the digest
            path = f"manifests/{digest}"
            is_stored = call_with_retry(self._has_resource, path, _MANIFEST_MEDIA_TYPE)
        if not is_stored:
            hint = "do not use that tag; push again, and if it recurs, something rewrites manifests"
            message = f"manifest digest mismatch for {self._name}:{tag}: expected {digest}"
            raise DamageError(message, hint)
        return digest

    def _has_resource(self, path: str, media_type: str = "") -> bool:
        response = self._connection.send_request("HEAD", path, media_type=media_type)
        if response.status not in (200, 404):
            raise self._connection.make_status_error(response)
        return response.status == 200

    def _upload_blob(self, blob: BlobDescriptor, file: IO[bytes]) -> None:
        """Upload `blob` in a single PUT, because support for chunked uploads varies."""
        connection = self._connection
        start_response = connection.send_request("POST", "blobs/uploads/")
        if start_response.status != 202:
            raise connection.make_status_error(start_response)
        location = start_response.headers.get("Location", "")
        url = connection.resolve_url(start_response, location, digest=blob.digest)
        response = connection.send_request("PUT", url, file, "application/octet-stream")
        if parse_error_code(response) in _RETRYABLE_UPLOAD_CODES:
            raise TransientError(connection.make_status_error(response).message)
        if not 200 <= response.status < 300:
            raise connection.make_status_error(response)

    def _upload_manifest(self, tag: str, manifest: bytes) -> str | None:
        body = io.BytesIO(manifest)
        response = self._connection.send_request(
            "PUT", f"manifests/{tag}", body, _MANIFEST_MEDIA_TYPE
        )
        if not 200 <= response.status < 300:
            raise self._connection.make_status_error(response)
        return response.headers.get("Docker-Content-Digest")
