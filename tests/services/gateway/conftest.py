import shutil

import pytest
from transformers import AutoTokenizer

from tests.services.gateway.support import ADMIN_KEY, AGENT_TEMPLATE, API_KEY, scripted_cluster


def pytest_configure(config):
    # The openai client says this of /v1/completions.
    config.addinivalue_line("filterwarnings", "ignore:deprecated$:DeprecationWarning")


@pytest.fixture(scope="package")
def _scripted(tiny_model):
    with scripted_cluster(tiny_model, "--api-key", API_KEY, "--admin-key", ADMIN_KEY) as cluster:
        yield cluster


@pytest.fixture
def scripted(_scripted):
    """A gateway with keys and the byte tokenizer, whose `.worker` says what it is told to."""
    with _scripted.fresh():
        yield _scripted


@pytest.fixture(scope="package")
def _agent(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("agent") / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"], True)
    tokenizer.save_pretrained(folder)
    template = folder.parent / "template.jinja"  # as Windows saves it
    template.write_text(AGENT_TEMPLATE, "utf-8-sig", newline="\r\n")
    flags = ["--chat-template", template, "--served-model-name", "agent,alias"]
    flags += ["--allowed-origins", "http://app.example", "--root-path", "/llm/"]
    with scripted_cluster(folder, "--api-key", API_KEY, *flags, context=4096) as cluster:
        yield cluster


@pytest.fixture
def agent(_agent):
    """Like `scripted`, for a model that reasons and calls tools, with markers as special tokens."""
    with _agent.fresh():
        yield _agent


@pytest.fixture(scope="module")
def tiny(tiny_cluster):
    """Real workers. Whatever a module has done to them, they serve again and hold no blocks."""
    yield tiny_cluster
    assert tiny_cluster.openai.completions.create(model="", prompt="Hi", max_tokens=2).choices
    tiny_cluster.wait_idle()
