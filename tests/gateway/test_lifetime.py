"""What a gateway takes from its checkpoint at the start, and what it tells clients at the end."""

import json
import shutil

import openai
import pytest

from tests.gateway.support import CHAT, HELLO, post, scripted_cluster


@pytest.mark.slow
def test_the_checkpoints_defaults_and_a_shutdown_in_mid_stream(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    defaults = {"temperature": 0.6, "top_p": 0.9, "top_k": None, "max_new_tokens": 7}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    with scripted_cluster(folder) as cluster:
        post(cluster, CHAT, messages=HELLO, top_p=0.5)
        post(cluster, "/generate", inputs="Hi", parameters={"do_sample": True})
        chat, tgi = (request.params for request in cluster.worker.requests)
        assert (chat.temperature, chat.top_p, chat.max_tokens) == (0.6, 0.5, 7)
        assert (tgi.temperature, tgi.top_p) == (1, 1)

        cluster.say("a", end=False)
        stream = cluster.openai.chat.completions.create(model="", messages=HELLO, stream=True)
        assert cluster.gateway.stop() == 0
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
