"""The real Claude Code and Codex, if they are on PATH, against a checkpoint that recites."""

import json
import shutil
import subprocess
import sys

import pytest

from baton.models.loading.hub import fetch_checkpoint
from tests import ROOT
from tests.services.gateway.api import agent_task
from tests.support.checkpoints import SMOL_135M
from tests.support.cluster import clean_environment
from tests.support.templates import template

# The processes have a namespace too, so that none outlives the test.
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
ALONE = [*UNSHARE, "sh", "-c", 'ip link set lo up && "$@"', "sh"]


@pytest.mark.slow
@pytest.mark.parametrize("program", ["claude", "codex"])
def test_an_agent_calls_a_tool_and_its_second_turn_is_cached(program, tmp_path):
    if not shutil.which(program):
        pytest.skip(f"needs `{program}` on PATH")
    if not shutil.which("unshare") or subprocess.run([*ALONE, "true"]).returncode:
        pytest.skip("needs network namespaces and iproute2")
    template(agent_task.TEMPLATE)  # nothing can be fetched in there
    fetch_checkpoint(SMOL_135M, weights=False)
    command = [*ALONE, sys.executable, "-m", agent_task.__name__, program, tmp_path]
    environment = clean_environment(HF_HUB_OFFLINE="1")
    subprocess.run(command, cwd=ROOT, env=environment, check=True, timeout=400)

    result = json.loads((tmp_path / "result.json").read_text())
    assert result["status"] == 0, result["output"]
    assert agent_task.NOTE in result["output"]  # only the tool can have said this
    assert agent_task.ANSWER in result["output"]
    first, second = result["requests"]
    print(f"{program}: {second['cached_tokens']} of {second['prompt_tokens']} tokens were cached")
    assert (first["status"], second["status"], first["cached_tokens"]) == (200, 200, 0)
    assert second["cached_tokens"] > 0.9 * second["prompt_tokens"]
