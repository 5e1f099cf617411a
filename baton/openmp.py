"""Makes torch's CPU threads sleep between operations, where OpenMP's default is to spin.

On cores that other work uses too, a spinning thread takes the time that the thread it waits for
needs, and a step's hundreds of small operations each lose a time slice.
"""

import ctypes
import os
import sys
import threading


def stop_spinning() -> None:
    """Sets OpenMP's wait policy to passive, unless the user has set one."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
        if sys.modules.get("torch") and sys.platform == "linux":
            threading.Thread(target=_hold_idle_threads, daemon=True).start()


def _hold_idle_threads() -> None:
    """Stops the spinning in a program that imported torch first, too early for the variable.

    GNU OpenMP has no call to change the policy, but all but stops spinning while it manages more
    threads than there are CPUs. So this starts such a team, whose threads sleep and last as long as
    the thread that made them.
    """
    torch_library = ctypes.CDLL(sys.modules["torch"]._C.__file__)
    harmless, size = ctypes.CDLL(None).getpid, (os.cpu_count() or 1) + 1
    torch_library.GOMP_parallel(harmless, None, size, 0)
    threading.Event().wait()
