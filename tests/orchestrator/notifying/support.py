"""Runs a server on loopback that takes what Apprise sends to a `json://` URL."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "t0kenOfTheWebhook"


class Inbox(ThreadingHTTPServer):
    """Under `/down/` it answers with an error, and under `/hangs/` it sends a header for ever."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.messages, self.is_closed = [], threading.Event()
        self.url = self.at("ok")

    def at(self, behaviour):
        return f"json://127.0.0.1:{self.server_port}/{behaviour}/{TOKEN}"

    def take(self):
        taken, self.messages = self.messages, []
        return taken


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path.startswith("/ok/"):
            self.server.messages.append(message)
        self.send_response(500 if self.path.startswith("/down/") else 200)
        with contextlib.suppress(OSError):
            while self.path.startswith("/hangs/") and not self.server.is_closed.wait(0.2):
                self.flush_headers()  # No timeout on reading ends this.
                self.wfile.write(b"x")
            self.end_headers()

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def opened_inbox():
    with Inbox() as inbox:
        threading.Thread(target=inbox.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield inbox
        finally:
            inbox.is_closed.set()
            inbox.shutdown()
