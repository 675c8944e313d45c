"""Tests of retrying transient errors."""

import pytest

from forgestore import ForgestoreError
from forgestore.base import retry


def test_retry_fails_immediately_if_retry_after_exceeds_limit():
    def send_request():
        raise retry.make_http_error("request", 429, {"Retry-After": "3600"})

    with pytest.raises(ForgestoreError, match="retry delay of 3600 s"):
        retry.call_with_retry(send_request)
