"""A process group ends its members."""

import os
import signal
import subprocess

from baton.services.common.processes import ProcessGroup


def test_closing_kills_the_members_while_a_copy_of_the_keepers_pipe_is_open():
    group = ProcessGroup()
    member = group.spawn(["sleep", "60"], subprocess.DEVNULL)
    with open(os.dup(group._keeper.stdin.fileno()), "wb"):  # as a fork would hold
        group.close()
    assert member.returncode == -signal.SIGKILL
