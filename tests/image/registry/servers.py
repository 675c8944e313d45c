"""Debian's docker-registry on loopback behind a proxy, and a fake token server."""

import base64
import datetime
import ipaddress
import json
import os
import threading
import time
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils

from tests.remote.proxy import FaultProxy
from tests.remote.servers import find_free_port, require_program, run_server

USER = "pusher"
PASSWORD = "pass:wörd-7f3a"
IDENTITY_TOKEN = "identity-91c2"
ENCODED_LOGIN = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()


@contextmanager
def start_registry(directory, auth=None, **http):
    """Start a registry and yield its proxy, whose `upstream_port` is the registry's port."""
    port = find_free_port()
    config = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(directory / "data")}},
        "http": {"addr": f"127.0.0.1:{port}", **http},
    }
    (directory / "config.yml").write_text(json.dumps(config | ({"auth": auth} if auth else {})))
    command = [require_program("docker-registry"), "serve", directory / "config.yml"]
    with run_server(command, port, directory / "log"), closing(FaultProxy(port)) as proxy:
        proxy.host = f"127.0.0.1:{proxy.port}"
        yield proxy


def create_certificate(directory, *, ca=True):
    """Write key.pem and a self-signed cert.pem for 127.0.0.1, and return both."""
    key = ec.generate_private_key(ec.SECP256R1())
    now = datetime.datetime.now(datetime.UTC)
    name = x509.Name.from_rfc4514_string("CN=test")
    day = datetime.timedelta(days=1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.BasicConstraints(ca=ca, path_length=None), critical=True)
        .add_extension(address, critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    key_format = serialization.PrivateFormat.PKCS8
    (directory / "cert.pem").write_bytes(certificate.public_bytes(pem))
    (directory / "key.pem").write_bytes(
        key.private_bytes(pem, key_format, serialization.NoEncryption())
    )
    return key, certificate


class FakeHttpServer(ThreadingHTTPServer):
    """An HTTP server whose `respond(request)` returns (status, headers, body). It logs requests."""

    def __init__(self, respond):
        super().__init__(("127.0.0.1", 0), _FakeRequestHandler)
        self.respond = respond
        self.log = []
        self.host = f"127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _FakeRequestHandler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def _handle_request(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.log.append(self)
        status, headers, body = self.server.respond(self)
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = _handle_request  # noqa: N815


class FakeTokenServer(FakeHttpServer):
    """A server that issues signed registry tokens. The next `expired_count` tokens are expired."""

    def __init__(self, directory):
        super().__init__(self._issue_token)
        self.key, self.certificate = create_certificate(directory)
        self.expired_count = 0
        self.settings = {
            "realm": f"http://{self.host}/token",
            "service": "the registry",
            "issuer": "tests",
            "rootcertbundle": str(directory / "cert.pem"),
        }

    def _issue_token(self, request):
        parameters = dict(parse_qsl(request.body.decode() or urlsplit(request.path).query))
        if request.command == "POST":
            grant_fields = (
                parameters["grant_type"],
                parameters["refresh_token"],
                bool(parameters["client_id"]),
            )
            if grant_fields != ("refresh_token", IDENTITY_TOKEN, True):
                return 400, {}, request.body
        elif (login := request.headers["Authorization"]) not in (None, f"Basic {ENCODED_LOGIN}"):
            return 401, {}, login.encode()
        resource_type, name, actions = parameters["scope"].split(":")
        is_anonymous = request.command == "GET" and login is None
        actions = ["pull"] if is_anonymous else actions.split(",")
        claims = {
            "iss": "tests",
            "aud": parameters["service"],
            "exp": int(time.time()) + (-600 if self.expired_count else 600),
            "jti": os.urandom(8).hex(),
            "access": [{"type": resource_type, "name": name, "actions": actions}],
        }
        self.expired_count = max(self.expired_count - 1, 0)
        field = "token" if request.command == "GET" else "access_token"
        return 200, {}, json.dumps({field: self._sign_jwt(claims)}).encode()

    def _sign_jwt(self, claims):
        chain = base64.b64encode(self.certificate.public_bytes(serialization.Encoding.DER))
        header = {"typ": "JWT", "alg": "ES256", "x5c": [chain.decode()]}
        signing_input = ".".join(
            _encode_base64url(json.dumps(part).encode()) for part in (header, claims)
        )
        r_value, s_value = utils.decode_dss_signature(
            self.key.sign(signing_input.encode(), ec.ECDSA(hashes.SHA256()))
        )
        return f"{signing_input}.{_encode_base64url(r_value.to_bytes(32) + s_value.to_bytes(32))}"


def _encode_base64url(data):
    return base64.urlsafe_b64encode(data).decode().rstrip("=")
