"""An OpenAI-style server on loopback whose answers, pauses and faults a test dictates."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from typer.testing import CliRunner

from baton import cli


def text(content, finish=None):
    return {"choices": [{"delta": {"content": content}, "finish_reason": finish}]}


def usage(prompt_tokens, completion_tokens):
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return {"choices": [], "usage": counts | {"prompt_tokens_details": {"cached_tokens": 2}}}


def plain(body):
    count = body.get("max_tokens", 2)
    return [*[text("la ")] * count, text("", "length"), usage(10, count)]


def baton(*words, stdin=None):
    """Runs the command in this process. A SetupError is raised, not printed."""
    words = [str(word) for word in words]
    return CliRunner().invoke(cli.app, words, input=stdin, catch_exceptions=False)


class ScriptedServer(ThreadingHTTPServer):
    """`script(body)` gives a status to fail with, a body, or events, bytes and pauses (s)."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script = plain
        self.bodies, self.times = [], []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_GET(self):
        self.begin(200 if self.path == "/v1/models" else 404)
        self.wfile.write(b'{"data": [{"id": "scripted"}]}')

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self.server.times.append(time.monotonic())
        steps = self.server.script(body)
        if isinstance(steps, int):
            self.begin(steps)
            self.wfile.write(b'{"error": {"message": "[bold]No \\u001b[2Jroom."}}')
            return
        self.begin(200)
        if isinstance(steps, bytes):
            self.wfile.write(steps)
            return
        with contextlib.suppress(ConnectionError):
            for step in steps:
                if isinstance(step, float):
                    time.sleep(step)
                elif isinstance(step, bytes):
                    self.wfile.write(step)
                else:
                    self.wfile.write(f"data: {json.dumps(step)}\n\n".encode())
            self.wfile.write(b"data: [DONE]\n\n")

    def begin(self, status):
        self.send_response(status)
        self.end_headers()

    def log_message(self, *_):
        pass
