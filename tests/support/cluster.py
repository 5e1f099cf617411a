"""Redis, a gateway and workers as real processes on free loopback ports."""

import functools
import os
import signal
import socket
import tempfile
import time
from pathlib import Path

from baton.services.common.flags import ENV_PREFIX
from baton.services.common.processes import ProcessGroup, free_port, python_module
from baton.services.launcher.local_redis import redis_command, wait_until_listening
from tests.support.forks import ForkingGroup

START_SECONDS = 180
STATUS_AGE = 0.5  # the most that a row of /admin/workers lags


def clean_environment(**extra):
    """This process's environment, without the settings of whoever runs the tests."""
    return {k: v for k, v in os.environ.items() if not k.startswith(ENV_PREFIX)} | extra


def wait_for(condition, seconds=30, describe=lambda: ""):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s\n{describe()}"
        time.sleep(0.05)
    return value


class Service:
    def __init__(self, name, process, log_path):
        self.name, self.process, self.pid = name, process, process.pid
        self.expected = True  # whether the cluster should count on it
        self._log_path = log_path

    def kill(self):
        self.expected = False
        self.process.kill()
        self.process.wait(30)

    def stop(self):
        """Send SIGTERM, and return the exit status."""
        self.expected = False
        self.process.terminate()
        self.process.send_signal(signal.SIGCONT)
        return self.process.wait(30)

    def freeze(self):
        self.expected = False
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.expected = True
        self.process.send_signal(signal.SIGCONT)

    def log(self):
        return self._log_path.read_text(errors="replace")


class Processes:
    """Starts services, keeps their logs, and kills them all on leaving."""

    forks = True  # False starts gateways and workers in new interpreters, as users do

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="baton-test-")
        self._group = ForkingGroup() if self.forks else ProcessGroup()
        self.services = []
        return self

    def __exit__(self, *exception):
        self._group.close()
        if exception[0] is not None:
            print(self.logs())
        self._folder.cleanup()

    def start(self, name, command, env=None):
        log_path = Path(self._folder.name, f"{len(self.services)}.log")
        with log_path.open("wb") as log:
            process = self._group.spawn([str(word) for word in command], log, env)
        self.services.append(Service(name, process, log_path))
        return self.services[-1]

    def start_redis(self, port):
        service = self.start("redis", redis_command(port))
        wait_until_listening(service.process, port)
        return service

    def logs(self):
        return "\n".join(f"--- {s.name} (pid {s.pid})\n{s.log()[-6000:]}" for s in self.services)


class Cluster(Processes):
    """Entering starts Redis and a gateway. Workers run in float32 on one CPU thread by default.

    Every prompt is handed over, unless `local_prefill` leaves that to the router's predictions.
    """

    def __init__(self, model, gateway_flags=(), local_prefill=False):
        self.model, self._local_prefill = str(model), local_prefill
        self._gateway_flags = [str(flag) for flag in gateway_flags]
        self._redis_port = free_port()
        self._port = next(port for port in iter(free_port, None) if port != self._redis_port)
        self.redis_url = f"redis://127.0.0.1:{self._redis_port}"
        self.url = f"http://127.0.0.1:{self._port}"
        self._workers = []

    def __enter__(self):
        import httpx

        super().__enter__()
        # Plain HTTP needs no certificates, which are slow to load.
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False, verify=False)
        # While it is bound, Linux picks the port for no one else, and a gateway can still take it.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            self._reservation.bind(("127.0.0.1", self._port))
            self.redis = self.start_redis(self._redis_port)
            self._start_gateway()
        except BaseException as error:
            self.__exit__(type(error))
            raise
        return self

    def __exit__(self, *exception):
        self.http.close()
        self._reservation.close()
        super().__exit__(*exception)

    @functools.cached_property
    def openai(self):
        import openai

        key = self._gateway_flag("--api-key") or "unused"
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=120)

    def add_worker(self, role, *flags):
        """Returns at once."""
        worker = self._start_baton(role, "--device", "cpu", "--threads", "1", *flags)
        self._workers.append(worker)
        return worker

    def workers(self):
        key = self._gateway_flag("--admin-key") or self._gateway_flag("--api-key")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return self.http.get("/admin/workers", headers=headers).raise_for_status().json()["workers"]

    def wait_ready(self):
        """Wait for every worker that was added, and was not killed, stopped or frozen."""

        def ready():
            pids = {row["pid"] for row in self.workers() if row["state"] == "ready"}
            return all(worker.pid in pids for worker in self._workers if worker.expected)

        self._wait(ready, START_SECONDS)

    def wait_idle(self, seconds=30):
        """Wait until no worker that answers has requests or holds blocks, and return the rows."""
        rows = []

        def idle():
            rows[:] = self.workers()
            gone = {worker.pid for worker in self._workers if not worker.expected}
            live = [r for r in rows if r["state"] != "unreachable" and r["pid"] not in gone]
            return not any(r["running"] or r["waiting"] or r["blocks_held"] for r in live)

        time.sleep(STATUS_AGE)
        wait_for(idle, seconds, lambda: f"{rows}\n{self.logs()}")
        return rows

    def restart_redis(self):
        """It comes back empty."""
        self.redis.kill()
        self.redis = self.start_redis(self._redis_port)

    def restart_gateway(self, *more_flags):
        self._gateway_flags += map(str, more_flags)
        self.gateway.kill()
        self._start_gateway()

    def _start_gateway(self):
        import httpx

        def healthy():
            try:
                return self.http.get("/health").is_success
            except httpx.TransportError:
                return False

        words = ["--port", self._port, *self._gateway_flags]
        if not self._local_prefill:  # a later flag wins
            words = ["--local-prefill-below", 0, *words]
        self.gateway = self._start_baton("gateway", *words)
        self._wait(healthy, START_SECONDS)

    def _start_baton(self, command, *flags):
        words = [*python_module("baton"), command, self.model, "--redis-url", self.redis_url]
        return self.start(command, [*words, *flags], clean_environment())

    def _gateway_flag(self, name):
        flags = self._gateway_flags
        return flags[flags.index(name) + 1] if name in flags else None

    def _wait(self, condition, seconds):
        def checked():
            for service in self.services:
                ended = service.expected and service.process.poll() is not None
                assert not ended, f"{service.name} exited:\n{service.log()}"
            return condition()

        wait_for(checked, seconds, self.logs)
