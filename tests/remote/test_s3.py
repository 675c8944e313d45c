"""Tests specific to the S3 backend."""

import multiprocessing
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from forgestore import ForgestoreError, Store
from forgestore.base import retry
from forgestore.remote.remote import Remote
from tests.helpers.common import run_cli
from tests.helpers.workers import run_script
from tests.image.registry.servers import create_certificate
from tests.remote import s3


def set_environment(monkeypatch, env):
    for name, value in env.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="module")
def minio_port(tmp_path_factory):
    with s3.start_minio(tmp_path_factory.mktemp("minio")) as port:
        yield port


@pytest.fixture
def endpoint(minio_port, store, pool, monkeypatch):
    store.add(pool)
    set_environment(monkeypatch, s3.build_aws_environment(f"http://127.0.0.1:{minio_port}"))
    return f"http://127.0.0.1:{minio_port}"


def test_garage_is_rejected_before_any_upload(store, pool, tmp_path, monkeypatch):
    store.add(pool)
    with s3.start_garage(tmp_path) as port:
        set_environment(monkeypatch, s3.build_aws_environment(f"http://127.0.0.1:{port}"))
        for _ in range(2):
            with pytest.raises(ForgestoreError, match="ignores conditional writes"):
                store.push("s3://pools/one")
        assert Remote("s3://pools/one").files.list_sizes("packs") == {}


def test_profile_provides_keys_and_endpoint(store, endpoint, tmp_path, monkeypatch):
    (tmp_path / "config").write_text(f"[profile team]\nendpoint_url = {endpoint}\n")
    (tmp_path / "keys").write_text(
        f"[team]\naws_access_key_id = {s3.KEY_ID}\naws_secret_access_key = {s3.SECRET}\n"
    )
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_PROFILE", "team")
    assert store.push("s3://pools").revisions == 1
    monkeypatch.setenv("AWS_PROFILE", "absent")
    with pytest.raises(ForgestoreError, match="absent"):
        store.push("s3://pools")


def test_missing_bucket_is_reported(store, endpoint):
    for command in (["push"], ["pull"]):
        process = run_cli("--store", store.path, *command, "s3://absent/pool", status=1)
        assert "NoSuchBucket" in process.stderr


def test_refused_connection_is_reported(store, endpoint, monkeypatch):
    monkeypatch.setattr(retry, "INITIAL_DELAY_SECONDS", 0)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{s3.find_free_port()}")
    with pytest.raises(ForgestoreError, match="Connection refused"):
        store.push("s3://pools/closed")


@contextmanager
def start_fake_server(respond, tls_context=None):
    """Yield the URL of a server whose status and headers are `respond(request)`."""

    class FakeS3Handler(BaseHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers = respond(self)
            body = b"<ListBucketResult/>" if status == 200 else b"<Error/>"
            self.send_response(status)
            for header in {**headers, "Content-Length": len(body)}.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

        do_HEAD = do_POST = do_GET  # noqa: N815

    with HTTPServer(("127.0.0.1", 0), FakeS3Handler) as server:
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"{'https' if tls_context else 'http'}://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("region_header", [{"x-amz-bucket-region": "eu-west-3"}, {}])
def test_client_follows_redirect_to_bucket_region(monkeypatch, region_header):
    """Check that the client switches region after HTTP 301 without a `Location` header."""

    def handle_request(request):
        is_correct_region = "/eu-west-3/" in request.headers.get("Authorization", "")
        return (200, {}) if is_correct_region else (301, region_header)

    with start_fake_server(handle_request) as url:
        set_environment(monkeypatch, s3.build_aws_environment(url))
        expected_message = "no forgestore remote" if region_header else "region"
        with pytest.raises(ForgestoreError, match=expected_message):
            Remote("s3://pools/far").read_head()


def test_private_certificate_authority_is_trusted_when_configured(tmp_path, monkeypatch):
    create_certificate(tmp_path, ca=False)
    tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls_context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    with start_fake_server(lambda request: (200, {}), tls_context) as url:
        set_environment(monkeypatch, s3.build_aws_environment(url))
        with pytest.raises(ForgestoreError, match="certificate is not trusted"):
            Remote("s3://pools").files.list_sizes("heads")
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "cert.pem"))
        assert Remote("s3://pools").files.list_sizes("heads") == {}


def test_denied_role_is_reported_as_settings_error(tmp_path, monkeypatch):
    (tmp_path / "config").write_text(
        f"[profile keys]\naws_access_key_id = {s3.KEY_ID}\naws_secret_access_key = {s3.SECRET}\n"
        "[default]\nsource_profile = keys\nrole_arn = arn:aws:iam::123456789012:role/pools\n"
    )
    with start_fake_server(lambda request: (403, {})) as url:
        set_environment(
            monkeypatch,
            s3.build_aws_environment(url) | {"AWS_CONFIG_FILE": str(tmp_path / "config")},
        )
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        with pytest.raises(ForgestoreError, match="AWS settings"):
            Remote("s3://pools").read_head()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("AWS_ACCESS_KEY_ID", "hush\r"),
        ("AWS_SESSION_TOKEN", "hush\r"),
        ("AWS_REGION", "us-east-1\r"),
        ("AWS_ENDPOINT_URL", "http://127.0.0.1:1\r"),
        ("AWS_ENDPOINT_URL", "http://127.0.0.1:99999"),
        ("AWS_SKIP_SIGNATURE", "maybe"),
        ("AWS_CA_BUNDLE", "absent.pem"),
    ],
)
def test_malformed_setting_raises_clear_error(store, endpoint, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ForgestoreError, match=r"AWS|endpoint") as exc_info:
        store.push("s3://pools/unset")
    assert "hush" not in str(exc_info.value)


def test_transfer_works_in_worker_processes(store, endpoint, tmp_path, forced_process_pool):
    store.push("s3://pools/workers")
    clone = Store.clone("s3://pools/workers", tmp_path / "clone")
    assert clone.checkout("main", tmp_path / "out").tasks == 3
    assert clone.pull(everything=True).bytes == 0


def test_forked_process_raises_instead_of_hanging(store, endpoint):
    store.push("s3://pools/forked")
    with (
        multiprocessing.get_context("fork").Pool(1) as pool,
        pytest.raises(ForgestoreError, match="forked"),
    ):
        pool.apply_async(store.pull, ["s3://pools/forked"]).get(20)


def test_workers_are_not_forked_after_s3_client_starts(endpoint, tmp_path):
    script = """
store = Store("store")
store.push("s3://pools/no-fork")
del os.fork
print(store.audit().verdict, store.checkout("main", "out").tasks)
"""
    assert run_script(tmp_path, script) == "unproven 3\n"
