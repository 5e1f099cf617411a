"""A checkpoint with a config, a model and a tokenizer of its own."""

import shutil

import pytest

from baton import LLM
from baton.models.registry import load_spec
from baton.proto.errors import SetupError
from tests.engine.support import make_engine
from tests.models.support import edit_json
from tests.services.worker.support import complete
from tests.support.cluster import Cluster
from tests.support.oracle import reference_logits

CODE = {
    "marking.py": """
from pathlib import Path
Path({mark!r}).touch()
FACTOR = 2
""",
    "configuration_own.py": """
from transformers import Olmo2Config
from .marking import FACTOR

class OwnConfig(Olmo2Config):
    model_type = "own"
""",
    "modeling_own.py": """
from transformers import Olmo2ForCausalLM
from .configuration_own import OwnConfig
from .marking import FACTOR

class OwnForCausalLM(Olmo2ForCausalLM):
    config_class = OwnConfig

    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.logits = output.logits * FACTOR
        return output
""",
    "tokenization_own.py": """
from tokenizers.normalizers import Lowercase
from transformers import PreTrainedTokenizerFast
from .marking import FACTOR

class OwnTokenizer(PreTrainedTokenizerFast):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.backend_tokenizer.normalizer = Lowercase()
""",
}
ASKED = {"max_tokens": 1, "temperature": 0, "logprobs": 0, "return_token_ids": True}


@pytest.fixture
def own(saved_type, tmp_path, monkeypatch):
    """Running any of its code makes the file `ran` beside it."""
    monkeypatch.setenv("HF_MODULES_CACHE", modules := str(tmp_path / "modules"))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", modules)
    folder = shutil.copytree(saved_type("olmo2"), tmp_path / "own")
    for name, text in CODE.items():
        (folder / name).write_text(text.format(mark=str(tmp_path / "ran")))
    classes = {"AutoConfig": "configuration_own.OwnConfig"}
    classes["AutoModelForCausalLM"] = "modeling_own.OwnForCausalLM"
    edit_json(folder / "config.json", model_type="own", auto_map=classes)
    classes = {"AutoTokenizer": [None, "tokenization_own.OwnTokenizer"]}
    edit_json(folder / "tokenizer_config.json", auto_map=classes, tokenizer_class="OwnTokenizer")
    return folder


def assert_its_code_ran(plain, choice):
    """The prompt was "HI", which its tokenizer reads as "hi", and its model doubles the logits."""
    expected = (2 * reference_logits(plain, [256, 71, 72])[-1]).log_softmax(-1)
    assert choice["token_ids"] == [int(expected.argmax())]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx([float(expected.max())], abs=2e-4)


def test_none_of_it_runs_without_the_flag(own, tiny_model):
    with pytest.raises(SetupError, match=r"modeling_own\.OwnForCausalLM.*--trust-remote-code"):
        LLM(own, device="cpu")
    with LLM(tiny_model, tokenizer=str(own), device="cpu") as llm:
        llm.generate("HI", max_tokens=1, progress=False)
    with pytest.raises(SetupError, match="--model-impl is baton"):
        load_spec(own, "baton", trust_remote_code=True)
    assert not (own.parent / "ran").exists()


def test_with_the_flag_all_of_it_runs_and_is_in_the_fingerprint(own, saved_type):
    with LLM(own, device="cpu", trust_remote_code=True) as llm:
        (result,) = llm.generate("HI", progress=False, **ASKED)
    assert_its_code_ran(saved_type("olmo2"), result.choices[0])
    assert (own.parent / "ran").exists()

    before = make_engine(own, trust_remote_code=True).model.fingerprint
    (own / "marking.py").write_text("FACTOR = 3")
    assert make_engine(own, trust_remote_code=True).model.fingerprint != before


@pytest.mark.slow
def test_through_a_gateway_and_a_worker(own, saved_type):
    with Cluster(own, ["--trust-remote-code"]) as cluster:
        cluster.add_worker("both", "--trust-remote-code")
        cluster.wait_ready()
        (choice,) = complete(cluster, "HI", **ASKED)["choices"]
    assert_its_code_ran(saved_type("olmo2"), choice)


def test_code_that_transformers_has_adopted_needs_no_flag(saved_type, tmp_path):
    file = shutil.copy(saved_type("stablelm") / "config.json", tmp_path / "config.json")
    edit_json(file, auto_map={"AutoModelForCausalLM": "modeling_stablelm.StableLmForCausalLM"})
    assert load_spec(tmp_path).code_identity == load_spec(saved_type("stablelm")).code_identity
