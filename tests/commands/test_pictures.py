"""Pictures through the commands, as a user runs them."""

import json
from dataclasses import replace

import httpx
import psutil
import pytest

from baton.proto.media import PIECE_BYTES
from tests.models.towers.cases import CASES, SIGLIP
from tests.models.towers.support import (
    asked,
    assert_answer_matches,
    file_of,
    openai_messages,
    picture,
    save_vision_model,
)
from tests.services.launcher.launcher import Launcher
from tests.support.cluster import wait_for
from tests.support.scripted import baton


@pytest.mark.slow
def test_up_with_an_encoder_takes_inputs_of_several_pieces(tmp_path, monkeypatch):
    sizes = {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}}
    tiny = CASES["idefics3"]
    config = tiny.config | {"vision_config": SIGLIP | {"image_size": 512, "patch_size": 64}}
    large = replace(tiny, config=config, image_processor=(tiny.image_processor[0], sizes))
    monkeypatch.setitem(CASES, "idefics3 large", large)
    assert PIECE_BYTES < 17 * 3 * 512 * 512  # a square picture's tiles
    folder, turns = save_vision_model(tmp_path / "model", "idefics3 large"), [[picture(0, 99, 99)]]

    with Launcher(tmp_path / "up", folder, "--encode", 1, "--speculate", "off") as up:
        url = up.wait_ready()
        with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
            body = {"messages": openai_messages(turns)} | asked()
            reply = http.post("/v1/chat/completions", json=body).raise_for_status()
            assert_answer_matches(folder, turns, reply.json())
            load = ("--images", 1, "--image-size", 64, "--input-tokens", 2, "--output-tokens", 2)
            baton("bench", url, *load, "--requests", 2)

            def runs():
                rows = http.get("/admin/workers").json()["workers"]
                return {row["role"]: row["tower_runs"] for row in rows}

            wait_for(lambda: runs() == {"encode": 3, "prefill": 0, "decode": 0}, describe=runs)
        assert up.log().count("loaded the tower") == 1
        mapped = (each.path for each in psutil.Process(up.child("gateway-0").pid).memory_maps())
        assert not any("libtorch" in path for path in mapped)
        up.process.terminate()
        assert up.wait_gone() == 0


def test_a_batch_names_local_files(vision_model, tmp_path):
    folder, source, target = vision_model("qwen2_5_vl"), tmp_path / "in", tmp_path / "out"
    (file := tmp_path / "a.png").write_bytes(file_of(picture(0)))
    messages = openai_messages([[{"type": "image_url", "image_url": {"url": file.as_uri()}}]])
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions"}
    source.write_text(json.dumps(line | {"body": {"messages": messages} | asked()}))
    flags = ("--allowed-local-media-path", tmp_path, "--device", "cpu", "--num-blocks", 50)
    baton("run-batch", folder, "-i", source, "-o", target, *flags, "--speculate", "off")
    assert_answer_matches(
        folder, [[picture(0)]], json.loads(target.read_text())["response"]["body"]
    )
