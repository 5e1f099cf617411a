import os
import subprocess
import sys

import pytest

from tests.support.cluster import clean_environment

# The CPU seconds that the second thread uses for each tiny operation and the pause after it.
WAITING = """
import time
torch.set_num_threads(2)
x = torch.ones(70_000)
def others():
    return time.process_time() - time.thread_time()
for turn in range(40):
    if turn == 20:
        before = others()
    x.add_(1)
    time.sleep(0.02)
print((others() - before) / 20)
"""


@pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs GNU OpenMP to spin"
)
@pytest.mark.parametrize("imports", ["import baton, torch", "import torch, baton"])
def test_threads_do_not_spin_between_operations(imports):
    env = clean_environment()
    del env["OMP_WAIT_POLICY"]
    seconds = subprocess.check_output([sys.executable, "-c", imports + WAITING], env=env)
    assert float(seconds) < 0.0005  # a spin takes milliseconds
