"""Stands between MLflow's clients and its server, and fails on request as a busy gateway does."""

import http.client
import threading
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import urlsplit

from tests.end_to_end.support import free_port

RESET = 0  # in place of a status: the connection is closed without an answer
_OF_ONE_HOP = ("connection", "content-length", "keep-alive", "transfer-encoding")


class _Fault(NamedTuple):
    status: int
    is_forwarded: bool
    path: str
    retry_after: int | None


class FlakyProxy:
    """Forwards every request, except those that it was told to fail.

    `path` limits a fault to the requests whose method and path, as in `POST /api/...`, hold that text.
    `refused` and `lost` count the faults so far, and `requests` lists every request.
    """

    def __init__(self, upstream_uri):
        self.refused = self.lost = 0
        self.requests = []
        self._upstream = urlsplit(upstream_uri).netloc
        self._faults = deque()
        self._lock = threading.Lock()
        self._server = _Server(("127.0.0.1", free_port()), _Handler)
        self._server.proxy = self
        self.uri = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def refuse(self, count, status=429, path="", retry_after=None):
        """Answers the next `count` requests with `status`, without forwarding them."""
        with self._lock:
            self._faults += [_Fault(status, False, path, retry_after)] * count

    def lose_answers(self, count, status=502, path=""):
        """Forwards the next `count` requests, so that they take effect, and then answers with `status`."""
        with self._lock:
            self._faults += [_Fault(status, True, path, None)] * count

    def heal(self):
        """Drops the faults that no request has met, and returns how many they were."""
        with self._lock:
            left, self._faults = len(self._faults), deque()
        return left

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def answer(self, method, path, headers, body):
        """Returns the status, the headers and the body."""
        fault = self._next_fault(f"{method} {path}")
        if fault is None:
            return self._forward(method, path, headers, body)
        if fault.is_forwarded:
            self._forward(method, path, headers, body)
        wait = [] if fault.retry_after is None else [("Retry-After", str(fault.retry_after))]
        return fault.status, wait, b"The proxy failed this request."

    def _next_fault(self, request):
        with self._lock:
            self.requests.append(request)
            fault = next((each for each in self._faults if each.path in request), None)
            if fault is not None:
                self._faults.remove(fault)
                self.lost += fault.is_forwarded
                self.refused += not fault.is_forwarded
            return fault

    def _forward(self, method, path, headers, body):
        connection = http.client.HTTPConnection(self._upstream)
        try:
            connection.request(method, path, body, dict(_end_to_end(headers)))
            response = connection.getresponse()
            return response.status, _end_to_end(response.getheaders()), response.read()
        except (OSError, http.client.HTTPException):
            return 502, [], b"The server behind the proxy is down."
        finally:
            connection.close()


def _end_to_end(headers):
    return [(name, value) for name, value in headers if name.lower() not in _OF_ONE_HOP]


class _Server(ThreadingHTTPServer):
    request_queue_size = 64  # A download opens many connections at once.

    def handle_error(self, request, client_address):
        """Says nothing, since the tests kill clients in the middle of a request."""


class _Handler(BaseHTTPRequestHandler):
    def _serve(self):
        status, headers, body = self.server.proxy.answer(
            self.command, self.path, self.headers.items(), self._body()
        )
        if status == RESET:
            return
        self.send_response_only(status)
        for name, value in [*headers, ("Content-Length", len(body))]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _serve

    def _body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []  # This is how requests sends an empty file.
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size))
            self.rfile.readline()
        self.rfile.readline()
        return b"".join(chunks)
