"""Create an S3 client with the AWS CLI's settings, most of which obstore does not read."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from botocore.configprovider import ConfiguredEndpointProvider
from botocore.credentials import Credentials
from botocore.exceptions import BotoCoreError, ClientError
from botocore.session import Session
from obstore.exceptions import BaseError
from obstore.store import S3Store

from forgestore.errors import ForgestoreError

if TYPE_CHECKING:
    from obstore.store import ClientConfig, S3Config, S3Credential

OWNER_PID = os.getpid()
"""The id of the only process in which the client's threads exist."""

_CREDENTIALS_TTL = timedelta(minutes=10)
_HINT = "check that `aws s3 ls` works"
# obstore panics on a setting that is invalid in a request, such as one read from a CRLF file.
_ENDPOINT_PATTERN = re.compile(
    r"https?://(?:[\w.-]+|\[[0-9a-fA-F:]+\])(?::([0-9]{1,5}))?(?:/[\w.~%/-]*)?", re.ASCII
)
_REGION_PATTERN = re.compile(r"[\w-]+", re.ASCII)


def create_s3_store(url: str, region: str | None = None) -> S3Store:
    """Create the client for `url`. `region` overrides the configured region."""
    bucket, prefix = _split_url(url)
    with _translate_settings_errors():
        session = Session()
        endpoint = _get_endpoint(session)
        region = region or _get_region(session)
        if not _REGION_PATTERN.fullmatch(region):
            raise ForgestoreError(f"invalid AWS region {region!r}", "check AWS_REGION")
        config: S3Config = {"region": region}
        if endpoint:
            config["endpoint"] = endpoint
        if credentials := session.get_credentials():
            # Fail early: obstore would report a connection error.
            _get_current_credentials(credentials)
        else:
            config["skip_signature"] = True
        options: ClientConfig = {
            "allow_http": endpoint.startswith("http://"),
            "timeout": "1h",  # the default of 30 s is too short for a pack on a slow connection
            "read_timeout": "300s",
        }
        if ca_bundle := session.get_config_variable("ca_bundle"):
            options["root_certificate"] = Path(ca_bundle).read_bytes()
        provider = partial(_get_current_credentials, credentials) if credentials else None
        return S3Store(
            bucket,
            prefix=prefix or None,
            config=config,
            client_options=options,
            retry_config={"max_retries": 0},
            credential_provider=provider,
        )


def fetch_bucket_region(url: str) -> str | None:
    """Return the bucket's region. S3 reports it even when it denies an anonymous request."""
    from forgestore.base import http

    with _translate_settings_errors():
        session = Session()
        endpoint = _get_endpoint(session) or f"https://s3.{_get_region(session)}.amazonaws.com"
        ca_bundle = session.get_config_variable("ca_bundle")
    with http.translate_http_errors(url):
        response = http.get_session().head(
            f"{endpoint.rstrip('/')}/{_split_url(url)[0]}",
            auth=http.skip_auth,
            verify=ca_bundle,
            timeout=http.TIMEOUT_SECONDS,
        )
    return response.headers.get("x-amz-bucket-region")


def _split_url(url: str) -> tuple[str, str]:
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    return bucket, prefix


def _get_region(session: Session) -> str:
    return os.environ.get("AWS_REGION") or session.get_config_variable("region") or "us-east-1"


def _get_endpoint(session: Session) -> str:
    provider = ConfiguredEndpointProvider(session.full_config, session.get_scoped_config(), "s3")
    endpoint = provider.provide() or os.environ.get("AWS_ENDPOINT", "")
    match = _ENDPOINT_PATTERN.fullmatch(endpoint)
    if endpoint and (not match or int(match[1] or 0) >= 1 << 16):
        hint = "write it as https://HOST[:PORT]"
        raise ForgestoreError("the S3 endpoint is not a valid URL", hint)
    return endpoint


def _get_current_credentials(credentials: Credentials) -> S3Credential:
    with _translate_settings_errors():
        key, secret, token, *_ = credentials.get_frozen_credentials()
    if not f"{key}{secret}{token}".isprintable():
        raise ForgestoreError("an AWS key or token contains an unprintable character", _HINT)
    return {
        "access_key_id": key or "",
        "secret_access_key": secret or "",
        "token": token,
        "expires_at": datetime.now(UTC) + _CREDENTIALS_TTL,
    }


@contextmanager
def _translate_settings_errors() -> Iterator[None]:
    try:
        yield
    except (BotoCoreError, ClientError, BaseError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise ForgestoreError(f"the AWS settings cannot be used: {reason}", _HINT) from None
