"""A small threaded HTTP server on loopback, whose answers come from a function."""

import contextlib
import http.client
import json
import socket
import socketserver
import ssl
import struct
import subprocess
import threading
import time
from dataclasses import dataclass, field
from email.utils import formatdate
from functools import cached_property
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import parse_qsl, unquote

HOP_BY_HOP = {"connection", "keep-alive", "transfer-encoding", "expect", "content-length"}


class Request:
    def __init__(self, method, target, headers, stream=None):
        self.method = method
        self.target = target
        self.headers = {name.lower(): value for name, value in headers.items()}
        self.stream = stream
        self.length = int(self.headers.get("content-length", 0))
        path, _, query = target.partition("?")
        self.path = unquote(path)
        self.query = dict(parse_qsl(query, keep_blank_values=True))

    @cached_property
    def body(self):
        body = self.stream.read(self.length) if self.length else b""
        if len(body) < self.length:
            raise ConnectionResetError("the client went away")
        return body

    @property
    def form(self):
        return dict(parse_qsl(self.body.decode()))

    def __repr__(self):
        return f"{self.method} {self.target}"


@dataclass
class Response:
    status: int = 200
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    cut_after: int | None = None  # hang up after this many bytes of the body
    busy_for: int = 0  # send this many spaces before the body, ten a second


def json_response(value, status=200, headers=None):
    headers = {"content-type": "application/json"} | (headers or {})
    return Response(status, json.dumps(value).encode(), headers)


def send(port, request):
    """Passes a request on unchanged, its Host and so its signature included."""
    headers = {name: value for name, value in request.headers.items() if name not in HOP_BY_HOP}
    body = request.body
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as link:
        # A server may answer, and stop reading, before the body is through.
        with contextlib.suppress(BrokenPipeError):
            link.request(request.method, request.target, body or None, headers)
        answer = link.getresponse()
        kept = {k.lower(): v for k, v in answer.getheaders() if k.lower() not in HOP_BY_HOP}
        return Response(answer.status, answer.read(), kept)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        request = Request(self.command, self.path, self.headers, self.rfile)
        response = self.server.answer(request)
        if response is None:
            self.reset()
            return
        _ = request.body
        self.send_response_only(response.status)
        headers = {
            "date": formatdate(usegmt=True),
            "content-length": response.busy_for + len(response.body),
        }
        for name, value in (headers | response.headers).items():
            self.send_header(name, value)
        self.end_headers()
        for _ in range(response.busy_for):
            self.wfile.write(b" ")
            time.sleep(0.1)
        self.wfile.write(response.body[: response.cut_after])
        if response.cut_after is not None:
            self.close_connection = True

    def reset(self):
        self.close_connection = True
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()

    do_GET = do_PUT = do_POST = do_DELETE = serve


class Server(socketserver.ThreadingTCPServer):
    """`answer(request)` returns a Response, or None to reset the connection."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, answer, certificate=None, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.answer = answer
        self.connections = 0
        self.closing = threading.Event()
        self.host = f"127.0.0.1:{self.server_address[1]}"
        self.url = f"{'https' if certificate else 'http'}://{self.host}"
        self._tls = None
        if certificate:
            self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self._tls.load_cert_chain(certificate.file, certificate.key)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def get_request(self):
        connection, address = super().get_request()
        self.connections += 1
        if self._tls:
            connection = self._tls.wrap_socket(
                connection, server_side=True, do_handshake_on_connect=False
            )
        return connection, address

    def finish_request(self, request, client_address):
        # Clients that are killed or give up are part of the tests.
        with contextlib.suppress(OSError):
            super().finish_request(request, client_address)

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@dataclass
class Certificate:
    file: Path
    key: Path


def make_certificate(folder, name="IP:127.0.0.1"):
    """A self-signed certificate, which is therefore its own authority."""
    made = Certificate(folder / "certificate.pem", folder / "key.pem")
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    files = ["-out", made.file, "-keyout", made.key]
    subprocess.run(
        [*command, "-addext", f"subjectAltName={name}", *files], check=True, capture_output=True
    )
    return made
