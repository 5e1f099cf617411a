"""Each fetch runs in a process of its own, because the hub's client reads its variables once."""

import json
import subprocess
import sys

import pytest

from baton.models.loading.hub import fetch_checkpoint
from baton.proto.errors import SetupError
from tests.support.mock_hub import TOKEN

FETCH = """
import json, sys
from baton.models.loading.hub import fetch_checkpoint
from baton.proto.errors import SetupError
try:
    checkpoint = fetch_checkpoint(**json.loads(sys.argv[1]))
    files = [path for path in checkpoint.folder.rglob("*") if path.is_file()]
    print(checkpoint.commit, *sorted(str(path.relative_to(checkpoint.folder)) for path in files))
except SetupError as error:
    print(error)
"""
FETCH_ADAPTER = """
from baton.models.lora.files import read_adapter, resolve_adapter
print(read_adapter(resolve_adapter("acme/tuned"))[1].decode())
"""
SMALL = {"config.json": b"{}", "tokenizer.json": b"tokens"}
SINGLE = SMALL | {"model.safetensors": b"weights"}


def fetch(hub, model="acme/tiny", revision=None, weights=True, script=FETCH, **env):
    """The commit and the folder's files, or the error's message."""
    arguments = json.dumps({"model": model, "revision": revision, "weights": weights})
    command = [sys.executable, "-c", script, arguments]
    return subprocess.check_output(command, env=hub.environment(**env), text=True).strip()


def test_only_the_needed_files_are_downloaded_and_only_once(hub):
    shards = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    index = json.dumps({"weight_map": {"a": shards[0], "b": shards[1], "c": shards[1]}})
    weights = {name: name.encode() for name in shards}
    weights["model.safetensors.index.json"] = index.encode()
    extras = ["consolidated.safetensors", "pytorch_model.bin", "onnx/model.onnx"]
    extras += ["onnx/config.json", "original/consolidated.00.pth", "original/tokenizer.model"]
    commit = hub.publish("acme/tiny", SMALL | weights | {name: name.encode() for name in extras})

    assert fetch(hub, weights=False).split() == [commit, *SMALL]
    assert fetch(hub).split() == [commit, *sorted(SMALL | weights)]
    assert sorted(hub.downloads) == sorted(SMALL | weights)


def test_mistrals_own_layout_is_downloaded_only_where_there_is_no_other(hub):
    own = dict.fromkeys(("consolidated.safetensors", "params.json", "tekken.json"), b"{}")
    both = hub.publish("acme/tiny", SINGLE | own)
    assert fetch(hub).split() == [both, *sorted(SINGLE)]
    alone = hub.publish("acme/own", own)
    assert fetch(hub, "acme/own").split() == [alone, *own]
    hub.close()
    assert fetch(hub, "acme/own").split() == [alone, *own]


def test_a_revision_is_resolved_and_then_needs_no_hub(hub):
    old = hub.publish("acme/tiny", SINGLE, branch="v1")
    hub.publish("acme/tiny", SINGLE | {"model.safetensors": b"newer"})
    found = fetch(hub, revision="v1")
    assert found.split() == [old, *sorted(SINGLE)]

    hub.requests.clear()
    assert fetch(hub, revision=old, HF_HUB_OFFLINE="1") == found
    assert hub.requests == []
    hub.close()
    assert fetch(hub, revision="v1") == found


def test_a_draft_head_with_torch_weights_and_no_tokenizer(hub):
    commit = hub.publish("acme/tiny", {"config.json": b"{}", "pytorch_model.bin": b"head"})
    assert fetch(hub) == f"{commit} config.json pytorch_model.bin"
    assert fetch(hub, HF_HUB_OFFLINE="1") == f"{commit} config.json pytorch_model.bin"


def test_a_gated_model_asks_for_a_token_and_takes_it(hub):
    commit = hub.publish("acme/tiny", SINGLE)
    hub.gated.add("acme/tiny")
    message = fetch(hub)
    assert "acme/tiny is gated" in message
    assert "HF_TOKEN" in message
    assert fetch(hub, HF_TOKEN=TOKEN).startswith(commit)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"model": "acme/tinny"}, "check the spelling"),
        ({"revision": "v9"}, "acme/tiny has no revision 'v9'"),
        ({"HF_HUB_OFFLINE": "1"}, "HF_HUB_OFFLINE forbids"),
        ({"model": "acme/gguf"}, "acme/gguf lacks weights"),
        ({"model": "./checkpoints"}, "there is no folder ./checkpoints"),
        ({"model": "runs/3/final"}, "neither a folder nor a hub id"),
        ({"model": ""}, "neither a folder nor a hub id"),
    ],
)
def test_a_failure_names_its_cause(hub, asked, message):
    hub.publish("acme/tiny", SINGLE)
    hub.publish("acme/gguf", SMALL | {"model.gguf": b"weights"})
    assert message in fetch(hub, **asked)


def test_a_hub_that_is_down(hub):
    hub.close()
    # The hub's client pauses for 23 s in all between its tries.
    impatient = "import time; time.sleep = lambda seconds: None" + FETCH
    assert "the hub did not provide it" in fetch(hub, script=impatient)


def test_the_digest_depends_on_the_config_alone(tmp_path):
    def digest(name, config=None):
        (tmp_path / name).mkdir()
        if config:
            (tmp_path / name / "config.json").write_text(config)
        return fetch_checkpoint(str(tmp_path / name), weights=True).config_digest

    assert digest("a", '{"x": 1}') == digest("copy", '{"x": 1}') != digest("b", '{"x": 2}')
    with pytest.raises(SetupError, match=r"config\.json"):
        digest("empty")


def test_shards_of_torch_weights(hub):
    index = json.dumps({"weight_map": {"a": "one.bin", "b": "two.bin"}}).encode()
    files = {"config.json": b"{}", "one.bin": b"1", "pytorch_model.bin.index.json": index}
    commit = hub.publish("acme/tiny", files | {"two.bin": b"2", "training_args.bin": b"3"})
    assert fetch(hub).split() == [commit, *files, "two.bin"]
    assert fetch(hub, HF_HUB_OFFLINE="1").split() == [commit, *files, "two.bin"]


@pytest.mark.parametrize("absent", [404, 403])
def test_a_mirror_that_only_serves_files_by_name(hub, absent):
    modules = [
        {"type": f"sentence_transformers.models.{kind}", "path": path}
        for kind, path in [("Transformer", ""), ("Pooling", "1_Pooling"), ("Dense", "2_Dense")]
    ]
    names = ["config.json", "tokenizer.model", "tekken.json", "chat_template.jinja", "a.st"]
    names += ["additional_chat_templates/tool_use.jinja", "1_Pooling/config.json"]
    names += ["2_Dense/config.json", "2_Dense/pytorch_model.bin"]
    files = {name: name.encode() for name in names} | {
        "model.safetensors.index.json": b'{"weight_map": {"a": "a.st"}}',
        "modules.json": json.dumps(modules).encode(),
    }
    hub.absent, commit = absent, hub.publish("acme/tiny", files | {"model.onnx": b""})
    assert fetch(hub).split() == [commit, *sorted(files)]
    assert fetch(hub, HF_HUB_OFFLINE="1").split() == [commit, *sorted(files)]
    assert "check the spelling" in fetch(hub, "acme/tinny")


def test_a_tokenizer_on_its_own_from_a_mirror(hub):
    hub.absent, commit = 404, hub.publish("acme/tiny", {"tekken.json": b"{}"})
    assert fetch(hub, weights=False) == f"{commit} tekken.json"
    hub.close()
    assert fetch(hub, weights=False) == f"{commit} tekken.json"


def test_a_file_that_fails_to_download_is_not_taken_for_absent(hub):
    hub.publish("acme/tiny", SINGLE | {"chat_template.jinja": b"template"})
    hub.broken.add("chat_template.jinja")
    assert "the hub did not provide it" in fetch(hub)


def test_the_code_that_a_config_names_is_fetched_with_its_imports_and_not_run(hub):
    config = json.dumps({"auto_map": {"AutoModel": "own.Own", "AutoConfig": "../up.Other"}})
    code = {"own.py": b"from .parts import x\nexit(1)", "parts.py": b"from .own import y"}
    files = SMALL | code | {"config.json": config.encode()}
    commit = hub.publish("acme/tiny", files | {"train.py": b""})
    assert fetch(hub, weights=False).split() == [commit, *sorted(files)]


def test_a_download_that_is_forbidden_is_not_taken_for_absent(hub):
    hub.publish("acme/tiny", SINGLE | {"chat_template.jinja": b"template"})
    hub.forbidden["GET", "chat_template.jinja"] = "The link has expired"
    assert "The link has expired" in fetch(hub)


def test_a_403_for_the_config_is_reported_with_its_reason(hub):
    hub.publish("acme/tiny", SINGLE)
    hub.forbidden = {("HEAD", name): "This token may not read gated models" for name in SINGLE}
    assert "This token may not read gated models" in fetch(hub)


def test_an_adapter_from_a_mirror(hub):
    hub.absent, config = 403, b'{"peft_type": "LORA"}'
    hub.publish("acme/tuned", {"adapter_config.json": config, "adapter_model.bin": b"factors"})
    command = [sys.executable, "-c", FETCH_ADAPTER]
    assert subprocess.check_output(command, env=hub.environment()) == b"factors\n"
