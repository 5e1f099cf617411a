"""vLLM's command lines, as far as the launcher."""

import json
import os
import shlex
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from baton import cli
from baton.proto.errors import SetupError


@pytest.fixture
def serve(monkeypatch):
    """What `baton serve LINE` hands to the launcher, and what it says."""
    calls = []
    monkeypatch.setattr("baton.services.launcher.main.run_cluster", lambda *a, **_: calls.append(a))
    monkeypatch.setattr(cli, "set_up_logging", lambda level: None)
    monkeypatch.setattr(os, "environ", os.environ.copy())

    def run(line):
        result = CliRunner().invoke(cli.app, ["serve", *shlex.split(line)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        model, cluster, gateway, workers, launch = calls.pop()
        settings = vars(launch) | vars(workers[0].engine) | vars(cluster) | vars(gateway)
        roles, notes = [worker.role for worker in workers], result.stderr.splitlines()
        return SimpleNamespace(**settings, model=model, roles=roles, notes=notes)

    return run


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("a/b", {"model": "a/b", "roles": ["both"], "host": "127.0.0.1"}),
        ("--model a/b -tp 2 -pp=3", {"tensor_parallel_size": 2, "pipeline_parallel_size": 3}),
        ("--port 9 a/b --enforce-eager", {"model": "a/b", "port": 9, "enforce_eager": True}),
        ("--enforce-eager a/b --tensor-parallel 4", {"model": "a/b", "tensor_parallel_size": 4}),
        ("a/b --dtype half --max_model_len 8k", {"dtype": "float16", "max_model_len": 8000}),
        ("a/b --max-model-len 8K", {"max_model_len": 8192}),
        ("a/b --max-model-len 25.6k", {"max_model_len": 25600}),
        ("a/b --max-model-len -1", {"max_model_len": None}),
        ("a/b --api-key k1 k_2 --api-key=-k.3", {"api_key": ["k1", "k_2", "-k.3"]}),
        ("a/b --served-model-name x y_z", {"served_model_name": "x,y_z"}),
        ("a/b -dp 3", {"roles": ["both"] * 3, "data_parallel_size": 1}),
        ("a/b -dp 8 -ep", {"roles": ["both"], "data_parallel_size": 8}),
        ("a/b -dp 2 --prefill 1", {"roles": ["prefill", "decode"], "data_parallel_size": 2}),
        ("a/b --prefill 1 --decode 2", {"roles": ["prefill", "decode", "decode"]}),
        (
            "a/b --enable-prefix-caching --no-enable-prefix-caching",
            {"enable_prefix_caching": False},
        ),
        ("a/b --kv-cache-dtype fp8_e4m3 -q fp8", {"kv_cache_dtype": "fp8", "quantization": "fp8"}),
        ("a/b -q bitsandbytes --load-format bitsandbytes", {"quantization": "bitsandbytes"}),
        ("a/b -q modelopt_fp4", {"quantization": None}),
        ("a/b -q quark", {"quantization": None}),
        ("a/b -q awq_marlin --block-size 1", {"quantization": None, "block_size": 16}),
        ("a/b --api-server-count 2 --num-gpu-blocks-override 9", {"gateways": 2, "num_blocks": 9}),
        (
            """a/b -sc '{"method": "eagle3", "model": "c/d", "num_speculative_tokens": 7}'""",
            {"speculate": "eagle", "draft_model": "c/d", "draft_tokens": 7},
        ),
        (
            "a/b --speculative-config.method qwen3_next_mtp -sc.num_speculative_tokens 2",
            {"speculate": "mtp", "draft_model": None, "draft_tokens": 2},
        ),
        (
            """a/b -sc '{"method": "medusa", "model": "c/d"}'""",
            {"speculate": "auto", "draft_model": None},
        ),
        (
            "a/b --hf-overrides.text_config.rope_theta 5 --hf_overrides.tied=True",
            {"hf_overrides": json.dumps({"text_config": {"rope_theta": 5}, "tied": True})},
        ),
    ],
)
def test_flags_have_vllms_meaning(serve, line, expected):
    given = vars(serve(line))
    assert {name: given[name] for name in expected} == expected


def test_each_flag_that_cannot_matter_gets_a_line_without_its_value(serve):
    line = "a/b --host 0.0.0.0 --insecure --async-scheduling --swap-space 1234 -O3"
    notes = serve(f"{line} -cc.pass_config.fuse True --no-enable-chunked-prefill").notes
    assert [note.split(":")[0].removeprefix("ignoring --") for note in notes] == [
        "async-scheduling",
        "swap-space",
        "optimization-level",
        "compilation-config",
        "no-enable-chunked-prefill",
    ]
    assert "1234" not in str(notes)
    assert "--host 0.0.0.0" in serve("a/b").notes[0]


def test_a_parsers_plug_in_gives_way_to_batons_own_parser(serve):
    given = serve("a/b --tool-parser-plugin ./parser.py --tool-call-parser nemotron_json")
    assert given.tool_call_parser == "nemotron_json"
    assert given.notes[0].startswith("ignoring --tool-parser-plugin")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_line_wins_over_a_config_file(serve, tmp_path, encoding):
    lines = [
        "model: a/b",
        "port: 7",
        "max_model_len: 8k",
        "enforce-eager: true",
        "no-enable-prefix-caching: true",
        "trust-remote-code: false",
        "headless: false",
        "api-key: [k1, k2]",
        "speculative-config: {method: ngram, num_speculative_tokens: 3}",
    ]
    (file := tmp_path / "config.yaml").write_text("\r\n".join(lines), encoding)
    given = serve(f"--config {file}")
    assert (given.model, given.port, given.max_model_len) == ("a/b", 7, 8000)
    assert (given.enforce_eager, given.enable_prefix_caching) == (True, False)
    assert (given.api_key, given.speculate, given.draft_tokens) == (["k1", "k2"], "ngram", 3)
    given = serve(f"c/d --port 8 --enable-prefix-caching --config {file}")
    assert (given.model, given.port, given.enable_prefix_caching) == ("c/d", 8, True)


def test_the_hubs_settings_become_its_variables(serve):
    serve("a/b --hf-token abc --download-dir /models")
    assert (os.environ["HF_TOKEN"], os.environ["HF_HUB_CACHE"]) == ("abc", "/models")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "name one model"),
        ("a/b c/d", "name one model"),
        ("a/b --port", "--port needs a value"),
        ("a/b --max-modle-len 5", "the nearest is --max-model-len"),
        ("a/b --skip-tokenizer-init", "might change the answers"),
        ("a/b --io-processor-plugin x", "cannot run vLLM's Python classes"),
        ("a/b --ssl-ca-certs ca.pem", "put a proxy in front"),
        ("a/b --kv-transfer-config {}", "use --prefill N --decode N"),
        ("a/b -dp 8 -ep -pp 2", "--pipeline-parallel-size does not work with --data-parallel"),
        ("a/b -q torchao", "use --quantization fp8"),
        ("a/b -sc {", "--speculative-config takes a JSON object"),
        ("a/b --config absent.yaml", "cannot read --config absent.yaml"),
        ("""a/b --lora-modules '{"name": "x"}'""", "needs a name and a path"),
    ],
)
def test_what_cannot_be_followed_is_refused(serve, line, message):
    with pytest.raises(SetupError, match=message):
        serve(line)
