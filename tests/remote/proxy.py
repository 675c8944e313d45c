"""An HTTP proxy for one loopback server, which logs requests and injects faults."""

import http.client
import socket
import threading
from contextlib import closing, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_HOP_BY_HOP_HEADERS = ("connection", "transfer-encoding", "content-length", "expect")


@dataclass
class RequestRecord:
    method: str
    path: str
    headers: dict
    sent_bytes: int
    received_bytes: int = 0


class FaultProxy(ThreadingHTTPServer):
    """A proxy whose `fault(request)` returns None, or the name of a fault to inject.

    `429` and `refuse` (503) respond without forwarding. The other faults forward the request: `500`
    replaces the response, `cut` truncates it halfway, `flip` flips one of its bits, and `garble`
    flips a bit of the request.
    """

    request_queue_size = 128

    def __init__(self, upstream_port=None):
        super().__init__(("127.0.0.1", 0), _ProxyRequestHandler)
        self.upstream_port = upstream_port
        self.port = self.server_address[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.lock = threading.Lock()
        self.reset_state()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def reset_state(self):
        self.log = []
        self.fault = lambda request: None

    def close(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Ignore request errors, which occur when a test kills a client."""


def _flip_middle_bit(data):
    middle_offset = len(data) // 2
    return (
        data and data[:middle_offset] + bytes([data[middle_offset] ^ 1]) + data[middle_offset + 1 :]
    )


class _ProxyRequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def _read_body(self):
        if "Transfer-Encoding" not in self.headers:
            length = int(self.headers.get("Content-Length", 0))
            if len(body := self.rfile.read(length)) < length:
                raise ConnectionError
            return body
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def _forward_request(self):
        body = self._read_body()
        headers = {
            name: value
            for name, value in self.headers.items()
            if name.lower() not in _HOP_BY_HOP_HEADERS
        }
        record = RequestRecord(self.command, self.path, headers, len(body))
        with self.server.lock:
            self.server.log.append(record)
            fault = self.server.fault(record)
        if fault in ("429", "refuse"):
            return self._write_response(429 if fault == "429" else 503, [("Retry-After", "0")], b"")
        connection = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
        with closing(connection):
            request_body = _flip_middle_bit(body) if fault == "garble" else body
            connection.request(self.command, self.path, request_body or None, headers)
            response = connection.getresponse()
            data = response.read()
        record.received_bytes = len(data)
        if fault == "500":
            return self._write_response(500, [], b"")
        response_headers = [
            (name, value)
            for name, value in response.getheaders()
            if name.lower() not in _HOP_BY_HOP_HEADERS
        ]
        length = response.getheader("Content-Length") if self.command == "HEAD" else len(data)
        if fault == "cut":
            if data:
                self._write_response(
                    response.status, response_headers, data[: len(data) // 2], length
                )
            self.close_connection = True
            with suppress(OSError):
                self.connection.shutdown(socket.SHUT_RDWR)
            return None
        return self._write_response(
            response.status,
            response_headers,
            _flip_middle_bit(data) if fault == "flip" else data,
            length,
        )

    def _write_response(self, status, headers, data, length=None):
        self.send_response_only(status)
        for header in [*headers, ("Content-Length", str(length or len(data)))]:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_PATCH = do_DELETE = _forward_request  # noqa: N815
