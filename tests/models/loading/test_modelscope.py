"""Models from ModelScope, through its own client and a mock of the two routes that it uses."""

import hashlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import httpx
import modelscope_hub
import pytest
from huggingface_hub import constants

from baton.models.loading.hub import fetch_checkpoint
from baton.proto.errors import SetupError
from baton.services.common.processes import free_port
from tests.services.launcher.launcher import Launcher
from tests.support.cluster import clean_environment

REPO = "maker/Tiny-0.1B"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, hub = urlsplit(self.path), self.server
        query, route = dict(parse_qsl(url.query)), f"/api/v1/models/{REPO}/repo"
        files, status, body = hub.revisions.get(query.get("Revision")), 200, b""
        if files and url.path == f"{route}/files":
            listed = [
                {"Path": name, "Size": len(data), "Sha256": hashlib.sha256(data).hexdigest()}
                for name, data in files.items()
            ]
            body = json.dumps({"Code": 200, "Data": {"Files": listed}}).encode()
        elif files and url.path == route:
            hub.downloads.append(query["FilePath"])
            body = files[query["FilePath"]]
        else:
            status = 404
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def scope(tiny_files, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.revisions, hub.downloads = {"master": tiny_files | {"README.md": b"Hi"}}, []
        threading.Thread(target=hub.serve_forever, args=[0.02], daemon=True).start()
        variables = {
            "VLLM_USE_MODELSCOPE": "True",
            "MODELSCOPE_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "MODELSCOPE_CACHE": tmp_path / "cache",
            "MODELSCOPE_HOME": tmp_path / "home",
            "MODELSCOPE_API_TOKEN": "",
            "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false",  # or it asks which cloud region this is
            "no_proxy": "127.0.0.1",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        modelscope_hub.set_default_config(modelscope_hub.HubConfig())
        yield hub
        hub.shutdown()


def contents(checkpoint):
    return {path.name: path.read_bytes() for path in checkpoint.folder.iterdir()}


def test_only_what_is_needed_is_fetched_and_only_once(scope, tiny_files, monkeypatch):
    assert "model.safetensors" not in contents(fetch_checkpoint(REPO, weights=False))
    assert contents(fetch_checkpoint(REPO, weights=True)) == tiny_files
    assert sorted(scope.downloads) == sorted(tiny_files)
    scope.revisions.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert contents(fetch_checkpoint(REPO, weights=True)) == tiny_files
    with pytest.raises(SetupError, match="HF_HUB_OFFLINE"):
        fetch_checkpoint(REPO, "v2", weights=False)


def test_a_revision_and_new_weights_of_the_same_size(scope, tiny_files):
    fetch_checkpoint(REPO, weights=True)
    changed = tiny_files | {"model.safetensors": tiny_files["model.safetensors"][::-1]}
    scope.revisions = {"master": changed, "v1": tiny_files}
    assert contents(fetch_checkpoint(REPO, weights=True)) == changed
    assert contents(fetch_checkpoint(REPO, "v1", weights=True)) == tiny_files


def test_errors_name_their_cause(scope, monkeypatch):
    with pytest.raises(SetupError, match="check the spelling"):
        fetch_checkpoint("maker/other", weights=False)
    del scope.revisions["master"]["model.safetensors"]
    with pytest.raises(SetupError, match=r"needs model\.safetensors"):
        fetch_checkpoint(REPO, weights=True)
    monkeypatch.setitem(sys.modules, "modelscope_hub", None)
    with pytest.raises(SetupError, match=r"baton-serve\[modelscope\]"):
        fetch_checkpoint(REPO, weights=False)


@pytest.mark.slow
def test_baton_up_serves_a_tag_on_vertexs_port(scope, tiny_files, tmp_path):
    scope.revisions, port = {"v1": tiny_files}, free_port()
    # Nothing listens at this hub, so a service that asked Hugging Face would fail.
    env = clean_environment(HF_ENDPOINT=f"http://127.0.0.1:{free_port()}", HF_HUB_OFFLINE="0")
    env |= {"HF_HOME": str(tmp_path / "hf"), "BATON_PORT": "", "AIP_HTTP_PORT": str(port)}
    with Launcher(tmp_path / "up", REPO, "--revision", "v1", "--both", 1, env=env) as launcher:
        url = launcher.wait_ready()
        assert url.endswith(f":{port}")
        answer = httpx.post(f"{url}/v1/completions", json={"prompt": "Hi"}, trust_env=False)
        assert answer.json()["model"] == REPO
    assert sorted(scope.downloads) == sorted(tiny_files)
