"""`baton up` as a user runs it."""

import contextlib
import re
import subprocess
import sys

import psutil

from tests.support.cluster import START_SECONDS, clean_environment, wait_for

BATON = (sys.executable, "-m", "baton")


class Launcher:
    """Runs in `folder`, as a terminal's foreground job would: in a process group of its own."""

    def __init__(self, folder, *words, baton=BATON, command="up", env=None):
        folder.mkdir(exist_ok=True)
        self._log_path = folder / "up.log"
        with self._log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [str(word) for word in (*baton, command, *words)],
                cwd=folder,
                env={"BATON_PORT": "0", "BATON_DEVICE": "cpu"} | (env or clean_environment()),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
        self._descendants = set()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait(30)
        print(self.log())

    def log(self):
        return self._log_path.read_text(errors="replace")

    def wait_for_log(self, pattern):
        def found():
            running = self._running()
            match = re.search(pattern, self.log())
            assert match or running, f"it exited without saying {pattern!r}"
            return match

        return wait_for(found, START_SECONDS)

    def wait_ready(self):
        """The URL that it prints."""
        return self.wait_for_log(r"ready at (https?://\S+)/v1")[1]

    def child(self, name):
        return psutil.Process(int(self.wait_for_log(rf"started {name}, pid (\d+)")[1]))

    def wait_gone(self):
        """Wait for its end and for that of every process it started, and return its status."""
        wait_for(lambda: not self._running(), START_SECONDS)
        wait_for(lambda: not self._survivors(), 5, self._survivors)
        return self.process.returncode

    def _running(self):
        if self.process.poll() is not None:
            return False
        with contextlib.suppress(psutil.NoSuchProcess):
            self._descendants.update(psutil.Process(self.process.pid).children(recursive=True))
        return True

    def _survivors(self):
        survivors = []
        for process in self._descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    survivors.append(process)
        return survivors
