"""Parse the destination of a push, following Docker's rules for image references."""

import re

import msgspec

from forgestore.errors import UsageError

DOCKER_HUB = "docker.io"

_DNS_LABEL = r"[A-Za-z0-9]++(?:-++[A-Za-z0-9]++)*+"
_HOST_PATTERN = re.compile(
    rf"(?:{_DNS_LABEL}(?:\.{_DNS_LABEL})*+|\[[0-9A-Fa-f:]+\])(?::([0-9]{{1,5}}))?"
)
_PATH_COMPONENT = r"[a-z0-9]++(?:(?:__|[._]|-++)[a-z0-9]++)*+"
_TAGGED_PATH = re.compile(
    rf"({_PATH_COMPONENT}(?:/{_PATH_COMPONENT})*+)(?::(\w[\w.-]{{0,127}}))?", re.ASCII
)
_IMAGE_ID = re.compile("(?:sha256:)?[0-9a-f]{64}")
_MAX_NAME_LENGTH = 255
_HINT = "write [HOST[:PORT]/]PATH[:TAG], with the path in lower case, like ghcr.io/team/app:v1"


class ImageReference(msgspec.Struct, frozen=True):
    """A tagged image reference. `host` includes the port, if the reference specifies it."""

    host: str
    path: str
    tag: str

    @classmethod
    def from_text(cls, text: str) -> ImageReference:
        if "@" in text or _IMAGE_ID.fullmatch(text):  # not quoted: it may be `user:password@host`
            raise UsageError("the reference must be a tag, with no digest or login", _HINT)
        host, slash, tagged_path = text.partition("/")
        if not slash or (host != "localhost" and not re.search("[.:A-Z]", host)):
            host = DOCKER_HUB
            tagged_path = text
        host = normalize_host(host)
        if host == DOCKER_HUB and "/" not in tagged_path:
            tagged_path = f"library/{tagged_path}"
        host_match = _HOST_PATTERN.fullmatch(host)
        path_match = _TAGGED_PATH.fullmatch(tagged_path)
        if not host_match or not path_match or not 0 < int(host_match[1] or 1) < 1 << 16:
            raise UsageError(f"{text!r} is not a valid image reference", _HINT)
        reference = cls(host, path_match[1], path_match[2] or "latest")
        if len(reference.repository) > _MAX_NAME_LENGTH:
            message = f"a repository's name has at most {_MAX_NAME_LENGTH} characters"
            raise UsageError(message, _HINT)
        return reference

    @property
    def repository(self) -> str:
        return f"{self.host}/{self.path}"

    @property
    def server(self) -> str:
        """The host that serves the registry API."""
        return "registry-1.docker.io" if self.host == DOCKER_HUB else self.host


def normalize_host(host: str) -> str:
    return DOCKER_HUB if host == "index.docker.io" else host
