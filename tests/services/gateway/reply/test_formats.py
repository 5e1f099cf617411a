"""Formats by name, and from plug-ins."""

import pytest

from baton.proto.errors import SetupError
from baton.services.gateway.reply import formats
from baton.services.gateway.reply.formats import find_reasoning_format, find_tool_format
from tests.services.gateway.prompt.support import Judge
from tests.services.gateway.reply.support import config_for, parse

PLUG_IN = """
from baton.formats import Layout, Tags, ToolFormat

ACME = ToolFormat(
    name="acme",
    template_hint="<acme:call",
    layouts=(
        Layout(
            call='<acme:call name="{name}">{arguments}</acme:call>',
            syntax=Tags('<arg name="{key}">{value}</arg>'),
        ),
    ),
)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(module, source):
        (tmp_path / f"{module}.py").write_text(source)
        (info := tmp_path / "acme-1.dist-info").mkdir()
        (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[baton.formats]\nacme = {module}:ACME\n")
        monkeypatch.syspath_prepend(tmp_path)
        formats.installed.cache_clear()

    yield install
    formats.installed.cache_clear()


def test_a_plug_in_is_recognised_parsed_and_enforced(install):
    install("acme_format", PLUG_IN)
    assert find_tool_format("auto", "{{ '<acme:call name=' }}").name == "acme"
    text = '<acme:call name="edit"><arg name="count">2</arg><arg name="text">3</arg></acme:call>'
    assert parse(text, config_for("acme")) == [("edit", {"count": 2, "text": "3"})]
    judge = Judge(config_for("acme", enforced=True))
    assert [judge.accepts(each) for each in (text, text.replace("2", "x"))] == [True, False]


@pytest.mark.parametrize(
    ("source", "cause"),
    [("ACME = 1", "no ToolFormat"), (PLUG_IN.replace("{name}", ""), "needs {object}")],
)
def test_a_bad_plug_in_stops_the_start(install, source, cause):
    install(f"acme_{len(source)}", source)
    with pytest.raises(SetupError, match=cause):
        find_tool_format("auto")


def test_the_documented_names_are_known():
    tools = """hermes granite4 qwen3_coder qwen3_xml glm45 glm47 mistral llama3_json pythonic
        llama4_pythonic llama4_json deepseek_v3 deepseek_v31 kimi_k2 minimax_m2 openai gemma4
        granite phi4_mini_json internlm jamba seed_oss lfm2 olmo3 nemotron_json
        deepseek_v32 deepseek_v4 deepseek_v41"""
    reasoning = """think deepseek_r1 deepseek_v3 qwen3 glm45 kimi_k2 minimax_m2 nemotron_v3 mistral
        openai_gptoss gemma4 granite granite33 seed_oss"""
    assert all(map(find_tool_format, tools.split()))
    assert all(map(find_reasoning_format, reasoning.split()))
    assert find_reasoning_format("off", "</think>") is None


def test_an_unknown_name_is_refused_with_the_known_ones():
    with pytest.raises(SetupError, match=r"--tool-call-parser herms is not known.* hermes,"):
        find_tool_format("herms")
