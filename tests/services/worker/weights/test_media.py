"""An update of a model with a tower, in a fleet whose encode worker keeps the old one."""

import pytest
from transformers import AutoModelForImageTextToText
from transformers.core_model_loading import revert_weight_conversion

from baton.trainer import WeightSender
from tests.engine.weights.test_reloader import retrained
from tests.models.towers.support import asked, assert_answer_matches, openai_messages, picture
from tests.services.worker.support import row_of
from tests.services.worker.weights.support import command, update
from tests.support.cluster import Cluster

TURNS = [[picture(0), "What is this?"]]


@pytest.mark.slow
def test_no_row_of_the_old_tower_reaches_the_new_decoder(vision_model, tmp_path):
    new = retrained(old := vision_model("qwen2_5_vl"), tmp_path / "new")

    def check(folder):
        """Returns how many items the worker has computed, and how many it has received."""
        body = {"messages": openai_messages(TURNS)} | asked()
        assert_answer_matches(folder, TURNS, command(cluster, "/v1/chat/completions", **body))
        cluster.wait_idle()
        row = row_of(cluster, worker)
        return row["tower_runs"], row["media_received"]

    with Cluster(old) as cluster:
        worker, _ = cluster.add_worker("both"), cluster.add_worker("encode")
        cluster.wait_ready()
        assert check(old) == (0, 1)
        trained = AutoModelForImageTextToText.from_pretrained(new)
        WeightSender(cluster.url).send(
            revert_weight_conversion(trained, trained.state_dict()).items()
        )
        assert check(new) == (1, 1)
        update(cluster, old)
        assert check(old) == (1, 2)
