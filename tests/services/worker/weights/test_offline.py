"""The same on `baton.LLM`."""

import pytest
import torch

import baton
from tests.engine.support import DEVICES
from tests.engine.weights.test_reloader import retrained
from tests.models.towers.support import asked, assert_answer_matches, openai_messages, picture
from tests.services.worker.weights.support import PROMPT, expected, tensors_in


def answer(llm):
    (result,) = llm.generate(
        PROMPT, max_tokens=8, temperature=0, ignore_eos=True, return_token_ids=True
    )
    return result.choices[0]["token_ids"], result.system_fingerprint


@pytest.mark.parametrize("device", DEVICES)
def test_updates_and_sleep(old, new, device):
    settings = {"device": device, "dtype": "float32", "threads": 1, "num_blocks": 64}
    with baton.LLM(old, enable_sleep_mode=True, **settings) as llm:
        first = answer(llm)
        llm.start_weight_update()
        for name, tensor in tensors_in(new).items():
            llm.update_weights([(name, tensor := tensor.to(device))])
            tensor.zero_()
        assert answer(llm) == first
        name = llm.finish_weight_update()
        assert answer(llm) == (expected(new), name)

        llm.start_weight_update()
        llm.update_weights({"update_info": {"weights": [("model.norm.weight", torch.ones(64))]}})
        with pytest.raises(ValueError, match="lack"):
            llm.finish_weight_update()
        llm.sleep()
        with pytest.raises(ValueError, match="asleep"):
            answer(llm)
        llm.wake_up()
        assert answer(llm) == (expected(new), name)

        llm.sleep(level=2)
        llm.wake_up(["weights"])
        assert llm.update_weights_from_disk(old) == first[1]
        llm.wake_up(["kv_cache"])
        assert answer(llm) == first


@pytest.mark.slow
@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_tower_is_replaced_and_its_outputs_are_forgotten(vision_model, tmp_path, is_lazy):
    old, turns = vision_model("idefics3"), [["Look: ", picture(0)]]
    new = retrained(old, tmp_path / "new")
    with baton.LLM(old, device="cpu", threads=1, num_blocks=64, lazy_tower=is_lazy) as llm:
        if not is_lazy:
            llm.chat(openai_messages(turns), **asked())
        llm.update_weights_from_disk(new)
        assert_answer_matches(new, turns, llm.chat(openai_messages(turns), **asked())[0])
