import re
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

import baton
from baton import cli
from baton.engine.config import EngineConfig
from baton.proto.errors import SetupError
from baton.services.common.flags import as_environment
from baton.services.common.hosts import HostSettings
from baton.services.common.settings import ClusterSettings, WorkerSettings
from tests.commands import flags_page

BATCH_FILES = ["--input-file", "-i", "--output-file", "-o"]  # these have no variable


def arguments_of(monkeypatch, entry_point, words, env):
    """What the command line hands to a service."""
    calls = []
    monkeypatch.setattr(entry_point, lambda *arguments, **_: calls.append(arguments))
    monkeypatch.setattr(cli, "set_up_logging", lambda level: None)
    result = CliRunner().invoke(cli.app, words, env=env, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return calls[0]


def up(monkeypatch, *flags, **env):
    entry_point = "baton.services.launcher.main.run_cluster"
    return arguments_of(monkeypatch, entry_point, ["up", "a/b", *flags], env)


def test_the_flags_page_is_current():
    page = flags_page.PAGE.read_text()
    assert page == flags_page.render(), "run python -m tests.commands.flags_page"
    commands = typer.main.get_command(cli.app).commands.values()
    flags = {name for command in commands for p in command.params for name in p.opts}
    rows = set(re.findall(r"^\| `(--[a-z-]+)", page, re.MULTILINE))
    assert {flag for flag in flags if flag.startswith("-")} == rows | set(BATCH_FILES)
    assert all(f"`{flag}`" in page for flag in BATCH_FILES)


def test_version_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "baton", "--version"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout == f"baton {baton.__version__}\n"
    loaded = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"torch", "transformers", "fastapi", "aiohttp", "numpy"}


@pytest.mark.parametrize("role", ["prefill", "decode", "both"])
def test_settings_survive_the_environment_and_a_flag_wins(monkeypatch, role):
    cluster = ClusterSettings(revision="v1", peer_timeout=0.5)
    engine = EngineConfig(enforce_eager=True, enable_prefix_caching=False, dtype="float16")
    env = as_environment(cluster, WorkerSettings(port=7000), engine)
    entry_point = "baton.services.worker.main.run_worker"
    given = arguments_of(monkeypatch, entry_point, [role, "a/b", "--port", "7002"], env)
    assert given == ("a/b", role, cluster, WorkerSettings(port=7002), engine, HostSettings())


def test_a_roles_flags_go_over_the_shared_ones(monkeypatch):
    own = "--num-blocks 64 --max-waiting 2 --no-enforce-eager --gpu-memory-utilization=0.5"
    *_, (prefill, decode), _ = up(
        monkeypatch,
        "--enforce-eager",
        "--block-size",
        "32",
        "--decode-args",
        own,
        BATON_NUM_BLOCKS="8",
    )
    assert prefill.engine == EngineConfig(num_blocks=8, block_size=32, enforce_eager=True)
    assert decode.engine == EngineConfig(num_blocks=64, block_size=32, gpu_memory_utilization=0.5)
    assert (prefill.settings, prefill.own_share) == (WorkerSettings(), False)
    assert (decode.settings, decode.own_share) == (WorkerSettings(max_waiting=2), True)


def test_a_roles_tp_goes_over_the_shared_one(monkeypatch):
    flags = ["--tensor-parallel-size", "2", "--decode-tp", "4", "--both", "1", "--decode", "1"]
    assert [worker.ranks for worker in up(monkeypatch, *flags)[3]] == [2, 4, 2]


@pytest.mark.parametrize("command", ["gateway", "decode"])
def test_listening_beyond_loopback_needs_a_secret(command):
    with pytest.raises(SetupError, match="BATON_CLUSTER_SECRET"):
        CliRunner().invoke(cli.app, [command, "./a", "--host", "0.0.0.0"], catch_exceptions=False)


def test_the_gateways_address_is_not_the_workers(monkeypatch):
    _, _, gateway, workers, _ = up(monkeypatch, "--host", "0.0.0.0", BATON_PORT="9000")
    assert (gateway.host, gateway.port) == ("0.0.0.0", 9000)
    assert {(w.settings.host, w.settings.port) for w in workers} == {("127.0.0.1", 0)}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--decode", "-1"], "--decode must be at least 0"),
        (["--prefill", "0", "--decode", "0"], "needs a worker"),
        (["--prefill-tp", "0"], "--prefill-tp must be at least 1"),
        (["--decode-args", "--gpus 0-3"], "--gpus takes card numbers"),
        (["--decode-tp", "2", "--decode-args", "--gpus 0"], "one card for each"),
        (["--decode-args", "--blocks 3"], "in --decode-args: .*--blocks"),
        (["--decode-args", "--port 7000"], "in --decode-args: .*--port"),
        (["--prefill-args", "--num-blocks many"], "in --prefill-args: .*--num-blocks"),
        (["--prefill-args", "--block-size 24"], "in --prefill-args: --block-size must be"),
        (["--prefill-args", "--device 'cpu"], "in --prefill-args: .*quotation"),
    ],
)
def test_bad_flags_are_named(monkeypatch, flags, message):
    with pytest.raises(SetupError, match=message):
        up(monkeypatch, *flags)
