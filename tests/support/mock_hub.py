"""The three routes of the hub that a download uses, on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.cluster import clean_environment

TOKEN = "hf_mock"
_API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/?]+))?")
_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/([^?]+)")


class MockHub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.home = home
        self.revisions = {}  # repo -> branch or commit -> (commit, files)
        self.gated = set()
        self.absent = None  # a mirror's bare status for what it lacks, which includes listings
        self.broken = set()  # file names that fail
        self.forbidden = {}  # (method, file name) -> the reason that comes with its 403
        self.requests = []
        self.downloads = []  # file names
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def publish(self, repo, files, branch="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.revisions.setdefault(repo, {}).update(dict.fromkeys([branch, commit], (commit, files)))
        return commit

    def environment(self, **extra):
        """For a process that knows this hub only, and has an empty cache and no token."""
        env = {k: v for k, v in clean_environment().items() if not k.startswith(("HF_", "HUGGING"))}
        endpoint = f"http://127.0.0.1:{self.server_port}"
        own = {"HF_ENDPOINT": endpoint, "HF_HOME": str(self.home), "no_proxy": "127.0.0.1"}
        return env | own | extra

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        name = route = None
        if match := _API.match(self.path):
            repo, route, revision = match.groups()
        elif match := _FILE.match(self.path):
            repo, revision, name = match.groups()
        else:
            return self.answer(404)
        if repo not in self.server.revisions:
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if (revision := revision or "main") not in self.server.revisions[repo]:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = self.server.revisions[repo][revision]
        etags = {path: hashlib.sha1(body).hexdigest() for path, body in files.items()}

        # As on the real hub, anyone may list a gated model's files.
        if route == "tree":
            tree = [
                {"type": "file", "path": p, "size": len(files[p]), "oid": etags[p]} for p in files
            ]
            return self.answer(200, body=json.dumps(tree).encode())
        if name is None:
            info = {"id": repo, "sha": commit, "siblings": [{"rfilename": p} for p in files]}
            return self.answer(200, body=json.dumps(info).encode())
        if repo in self.server.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if reason := self.server.forbidden.get((self.command, name)):
            return self.answer(403, {"X-Error-Message": reason})
        if name in self.server.broken:
            return self.answer(400)
        if name not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET":
            self.server.downloads.append(name)
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": etags[name]}, files[name])

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, headers=(), body=b""):
        if self.server.absent and (status != 200 or self.path.startswith("/api/")):
            status, headers, body = self.server.absent, (), b""
        self.send_response(status)
        for key, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
