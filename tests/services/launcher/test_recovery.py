"""`baton up` when its processes freeze or keep dying."""

import os
import re
import signal
import sys
import time

import psutil
import pytest

from baton.services.probe import gateway_is_ready
from tests.services.launcher.launcher import Launcher
from tests.services.launcher.test_up import stream_chat
from tests.support.cluster import START_SECONDS, wait_for

pytestmark = pytest.mark.slow
FROZEN_SECONDS = 10
IMPATIENT = f"""
from baton.cli import main
from baton.services.launcher import supervisor
supervisor.FROZEN_SECONDS, supervisor.RESTART_DELAYS = {FROZEN_SECONDS}, (0, 0, 0)
main()
"""
UNREAD = """
import os
from baton.cli import main
_, pipe = os.pipe()
os.set_blocking(pipe, False)
os.write(pipe, bytes(2**20))  # fills it
os.set_blocking(pipe, True)
os.dup2(pipe, 1)
main()
"""


@pytest.fixture
def up(tiny_model, tmp_path):
    with Launcher(tmp_path, tiny_model, "--both", 1, baton=(sys.executable, "-c", IMPATIENT)) as up:
        up.wait_ready()
        yield up


def lives(up, name):
    return [int(pid) for pid in re.findall(rf"started {name}, pid (\d+)", up.log())]


def test_frozen_processes_are_restarted_but_a_sleep_kills_none(up, tiny_model):
    url, names = up.wait_ready(), ("redis", "gateway-0", "both-0")
    text, children = stream_chat(url, str(tiny_model)), [up.child(name) for name in names]

    launcher = psutil.Process(up.process.pid)
    for process in (launcher, *children):
        process.suspend()
    time.sleep(FROZEN_SECONDS + 2)
    launcher.resume()
    time.sleep(1)  # the launcher wakes first
    for process in children:
        process.resume()
    time.sleep(FROZEN_SECONDS + 2)  # nor is an idle process taken for a frozen one
    assert [len(lives(up, name)) for name in names] == [1, 1, 1]

    for process in children:
        process.suspend()
    wait_for(lambda: all(len(lives(up, name)) == 2 for name in names), 4 * FROZEN_SECONDS, up.log)
    wait_for(lambda: gateway_is_ready(f"{url}/ready"), START_SECONDS)
    assert stream_chat(url, str(tiny_model)) == text
    assert up.log().count("having been frozen") == 3


def test_the_fourth_death_of_redis_ends_all(up):
    for life in range(4):
        wait_for(lambda: len(lives(up, "redis")) > life)  # noqa: B023
        os.kill(lives(up, "redis")[life], signal.SIGKILL)
    wait_for(lambda: up.process.poll() is not None)
    assert up.wait_gone() == 1
    assert up.log().splitlines()[-1].startswith("error: redis was killed by signal 9")


def test_a_standard_output_that_nobody_reads_stops_nothing(tiny_model, tmp_path):
    with Launcher(tmp_path, tiny_model, "--both", 1, baton=(sys.executable, "-c", UNREAD)) as up:
        port = up.wait_for_log(r"serving .* port (\d+)")[1]
        wait_for(lambda: gateway_is_ready(f"http://127.0.0.1:{port}/ready"), START_SECONDS)
        time.sleep(1)  # for the launcher to see that too, and to greet
        up.process.send_signal(signal.SIGINT)
        assert up.process.wait(30) == 0
