"""A gateway that is open to the network says so."""

import shutil
import subprocess

import pytest

from baton.services.common.processes import python_module
from tests.support.cluster import START_SECONDS, Processes, clean_environment, wait_for

OWN_NETWORK = ["unshare", "--user", "--map-root-user", "--net"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "warnings"),
    [(["--host", "0.0.0.0"], 1), (["--host", "0.0.0.0", "--api-key", "key"], 0), ([], 0)],
)
def test_only_a_keyless_gateway_beyond_loopback_warns(tiny_model, flags, warnings):
    if not shutil.which("unshare") or subprocess.run([*OWN_NETWORK, "true"]).returncode:
        pytest.skip("needs a network namespace")
    command = [*OWN_NETWORK, *python_module("baton"), "gateway", tiny_model, "--insecure", *flags]
    with Processes() as processes:
        gateway = processes.start("gateway", command, clean_environment())
        wait_for(lambda: "serving" in gateway.log(), START_SECONDS, gateway.log)
        assert gateway.stop() == 0
        assert gateway.log().count("there is no API key") == warnings
