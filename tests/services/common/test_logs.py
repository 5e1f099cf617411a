"""A process whose standard error is a pipe that nobody reads."""

import re
import subprocess
import sys

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from baton.services.common.processes import free_port, python_module
from tests.support.cluster import clean_environment, wait_for

LINES = 20_000
FLOOD = f"""
import logging, sys
from baton.services.common.logs import set_up_logging
set_up_logging("info")
for number in range({LINES // 2}):
    logging.getLogger("baton").info("line %d %s", number, "." * 200)
    print("line of a library", "." * 200, file=sys.stderr)
"""
RELAY = f"""
import os, sys
from pathlib import Path
from baton.services.common import logs
from baton.services.launcher.supervisor import Child, Supervisor
logs.set_up_logging("info")
with Supervisor() as supervisor:
    command = [sys.executable, "-c", "for _ in range({LINES}): print('.' * 200)"]
    os.environ.update(logs.share_dropped_lines(Path(sys.argv[1])))
    supervisor.start(Child("chatty", command, os.environ)).process.wait()
print(logs.launcher_dropped_lines())
"""


@pytest.fixture
def start():
    processes = []

    def start(*command):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        processes.append(subprocess.Popen(command, env=clean_environment(), text=True, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


def test_it_goes_on_and_exits(start):
    assert start(sys.executable, "-c", FLOOD).wait(20) == 0


def test_every_line_is_written_or_counted_once_the_log_is_read_again(start):
    process = start(sys.executable, "-c", FLOOD + "print(flush=True); input()")
    process.stdout.readline()
    written = 0
    while not (notice := re.match(r"(\d+) lines .* dropped", process.stderr.readline())):
        written += 1
    assert written + int(notice[1]) == LINES


def test_an_error_is_written_before_an_abrupt_exit(start):
    script = FLOOD.partition("for ")[0] + "import os; logging.error('last words'); os._exit(1)"
    assert "last words" in start(sys.executable, "-c", script).communicate(timeout=20)[1]


def test_the_launcher_does_not_hold_up_its_children(start, tmp_path):
    process = start(sys.executable, "-c", RELAY, tmp_path / "drops")
    assert process.wait(20) == 0
    assert LINES / 2 < int(process.stdout.read()) <= LINES


@pytest.mark.slow
def test_a_gateway_serves_on_and_counts_what_it_drops(start, tiny_model, redis_url):
    port = free_port()
    flags = ["--port", str(port), "--redis-url", redis_url]
    start(*python_module("baton"), "gateway", tiny_model, *flags)

    def listens():
        try:
            return http.get("/health").is_success
        except httpx.TransportError:
            return False

    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=10, trust_env=False) as http:
        wait_for(listens, 120)
        for _ in range(2000):  # each is logged in some 800 bytes
            http.post("/nowhere", headers={"X-Request-Id": b"\xe9" * 128})
        families = text_string_to_metric_families(http.get("/metrics").text)
        (dropped,) = (each for each in families if each.name == "baton:dropped_log_lines")
        assert 0 < dropped.samples[0].value < 2000
