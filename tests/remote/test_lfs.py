"""Tests for LFS behavior that Gitea lacks: storage hosts, link expiry and no `Range` support."""

import base64
import hashlib
import json
import threading
import tracemalloc
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from forgestore import ForgestoreError
from forgestore.remote.backends.git.client import GitHostClient
from forgestore.remote.backends.git.lfs import LfsClient, LfsPointer
from forgestore.remote.url import parse_remote_url

DATA = bytes(range(256)) * (32 << 10)
POINTER = LfsPointer(hashlib.sha256(DATA).hexdigest(), len(DATA))
AUTHORIZATION = f"Basic {base64.b64encode(b'user:hush').decode()}"


class CallbackHandler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.log.append((self.command, self.path, self.headers))
        status, headers, data = self.server.respond(self.path, body)
        self.send_response(status)
        for header in {**headers, "Content-Length": len(data)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_PUT = do_GET  # noqa: N815


@pytest.fixture
def start_server(tmp_path, monkeypatch):
    """A factory for scripted servers. ~/.netrc provides the password for every host."""
    (tmp_path / "netrc").write_text("default login user password hush\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    servers = []

    def start_scripted_server(respond):
        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), CallbackHandler))
        server.respond = respond
        server.log = []
        server.handle_error = lambda *_: None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server

    yield start_scripted_server
    for server in servers:
        server.shutdown()
        server.server_close()


def make_batch_response(body, **fields):
    objects = [lfs_object | fields for lfs_object in json.loads(body)["objects"]]
    return 200, {}, json.dumps({"objects": objects}).encode()


def create_lfs_client(server):
    return LfsClient(GitHostClient(parse_remote_url(f"{server.url}/owner/pool")).transport)


def test_read_without_range_support_uses_bounded_memory(start_server):
    storage = start_server(lambda path, body: (200, {}, DATA))
    host = start_server(
        lambda path, body: make_batch_response(body, actions={"download": {"href": storage.url}})
    )
    lfs = create_lfs_client(host)
    offset = len(DATA) - 300_001
    assert lfs.read_range(POINTER, 5, 10) == DATA[5:15]
    tracemalloc.start()
    data = lfs.read_range(POINTER, offset, 1 << 30)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert data == DATA[offset:]
    assert peak_bytes < len(DATA) / 3
    assert [path for _, path, _ in host.log] == ["/owner/pool.git/info/lfs/objects/batch"]


@pytest.mark.parametrize("scenario", ["link", "echo", "redirect"])
def test_credentials_are_not_sent_to_other_hosts(start_server, scenario):
    storage = start_server(lambda path, body: (200, {}, DATA[:9]))

    def handle_request(path, body):
        if path == "/moved":
            return 307, {"Location": storage.url}, b""
        link = {
            "link": {"href": storage.url},
            "echo": {"href": storage.url, "header": {"authorization": AUTHORIZATION}},
            "redirect": {"href": f"{host.url}/moved", "header": {"X-Token": "the host's"}},
        }[scenario]
        return make_batch_response(body, actions={"download": link, "upload": link, "verify": link})

    lfs = create_lfs_client(host := start_server(handle_request))
    assert lfs.read_range(POINTER, 0, 9) == DATA[:9]
    assert lfs.upload_object(POINTER, b"data")
    assert all(headers["Authorization"] == AUTHORIZATION for _, _, headers in host.log)
    assert [method for method, _, _ in storage.log] == ["GET", "PUT", "POST"]
    assert not any(
        "Authorization" in request_headers or "X-Token" in request_headers
        for _, _, request_headers in storage.log
    )


def test_links_are_requested_and_renewed_in_batches(start_server):
    storage = start_server(
        lambda path, body: (206, {}, b"x") if path == valid_path else (403, {}, b"")
    )
    host = start_server(
        lambda _, body: make_batch_response(
            body, actions={"download": {"href": storage.url + valid_path}}
        )
    )
    lfs = create_lfs_client(host)
    pointers = [LfsPointer(f"{index:064}", 1) for index in range(150)]
    valid_path = "/first"
    assert lfs.find_stored_objects(pointers) == set(pointers)
    assert (lfs.read_range(pointers[0], 0, 1), len(host.log)) == (b"x", 2)
    valid_path = "/second"
    assert [lfs.read_range(pointer, 0, 1) for pointer in pointers[:20]] == [b"x"] * 20
    assert (len(host.log), len(storage.log)) == (3, 22)


def test_rejected_link_raises_error_without_its_url(start_server):
    storage = start_server(lambda path, body: (403, {}, path.encode()))
    link = {"href": f"{storage.url}/?signature=hush"}
    with pytest.raises(ForgestoreError, match="403") as exc_info:
        host = start_server(lambda _, body: make_batch_response(body, actions={"download": link}))
        create_lfs_client(host).read_range(POINTER, 0, 1)
    assert "hush" not in str(exc_info.value)
    assert len(storage.log) == 2


def test_error_includes_server_message_without_secrets_or_escapes(start_server):
    host = start_server(
        lambda _, body: make_batch_response(
            body, error={"code": 507, "message": "\x1b[2Jfull, hush"}
        )
    )
    with pytest.raises(ForgestoreError, match=r"\(\[2Jfull, \*\*\*\).*507"):
        create_lfs_client(host).upload_object(POINTER, DATA)


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ((200, {"Content-Type": "text/html"}, b"<p>Sign in"), "did not return a git protocol"),
        ((302, {"Location": "/again"}, b""), "too many redirects"),
        ((302, {"Location": "http://["}, b""), "malformed"),
        ((200, {"Content-Type": "application/x-git-upload-pack"}, b"zzzz"), "127.0.0.1"),
    ],
)
def test_non_git_server_raises_clear_error(start_server, response, message):
    server = start_server(lambda path, body: response)
    with pytest.raises(ForgestoreError, match=message):
        GitHostClient(parse_remote_url(f"{server.url}/pool")).list_refs()


def test_requests_are_compatible_with_github_and_gitlab(start_server):
    """Check that requests have git's user agent, and follow a redirect of the first request.

    GitHub requires the user agent. GitLab adds `.git` by redirecting only the first request.
    """

    def handle_request(path, body):
        if path.startswith("/pool/info/refs"):
            return 301, {"Location": path.replace("/pool/", "/pool.git/")}, b""
        lines = [b"# service=git-upload-pack\n", b"a" * 40 + b" refs/heads/main\0ofs-delta\n"]
        refs = b"".join(b"%04x%s0000" % (len(line) + 4, line) for line in lines)
        content_type = {"Content-Type": "application/x-git-upload-pack-advertisement"}
        return (403, {}, b"") if body else (200, content_type, refs)

    server = start_server(handle_request)
    with pytest.raises(ForgestoreError, match="403"):
        GitHostClient(parse_remote_url(f"{server.url}/pool")).fetch_objects(["refs/heads/main"])
    assert server.log[-1][:2] == ("POST", "/pool.git/git-upload-pack")
    assert all(headers["User-Agent"].startswith("git/") for _, _, headers in server.log)
