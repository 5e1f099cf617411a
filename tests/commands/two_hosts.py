"""Follows docs/deploying.md. Run in a new network namespace, which is host A; it makes host B."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import httpx

from baton.services.probe import gateway_is_ready
from tests import ROOT
from tests.support.cluster import START_SECONDS, Processes, clean_environment, wait_for

PAGE = ROOT / "docs" / "deploying.md"
IN_IPV6 = {"@10.0.0.1": "@[fd00::1]", "10.0.0.": "fd00::", "0.0.0.0": "::"}


def main(model, folder, version):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this in a new namespace"
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = clean_environment(MODEL=model, PATH=path, BATON_DEVICE="cpu", BATON_THREADS="1")
    os.chdir(folder)

    def local(text):
        for old, new in IN_IPV6.items() if version == "6" else ():
            text = text.replace(old, new)
        return text

    def block(title):
        return local(re.search(rf"```sh\n# {title}.*\n([^`]+)```", PAGE.read_text())[1])

    def shell(line, host=()):
        return [*host, "bash", "-ec", block("In every shell") + line]

    def run(line, host=()):
        subprocess.run([*host, "bash", "-ec", local(line)], check=True)

    def doctor(prefix=""):
        result = subprocess.run(
            shell(f"{prefix} baton doctor"), env=env, capture_output=True, text=True
        )
        print(result.stdout, result.stderr, flush=True)
        return result.stdout

    with Processes() as processes:
        holder = processes.start("host B", ["unshare", "--net", "sleep", "infinity"])
        wait_for(
            lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != os.readlink("/proc/self/ns/net")
        )
        a, b = [], ["nsenter", "--net", "--target", str(holder.pid)]
        run(f"ip link add eth0 type veth peer name eth0 netns {holder.pid}")
        for number, host in enumerate([a, b], 1):
            run(
                f"ip address add 10.0.0.{number}/{'24' if version == '4' else '64 nodad'} dev eth0",
                host,
            )
            run("ip link set lo up; ip link set eth0 up", host)

        run(block("Once"))
        for line in block("On host A").splitlines():
            processes.start("on A", shell(line), env)
        # Its own PID namespace keeps it from sharing memory with host A.
        apart = [*b, "unshare", "--pid", "--fork", "--mount-proc"]
        processes.start("on B", shell(block("On host B"), apart), env)
        url = "http://10.0.0.1:8000" if version == "4" else "http://[fd00::1]:8000"
        wait_for(lambda: gateway_is_ready(f"{url}/ready"), START_SECONDS)
        answer = httpx.post(
            f"{url}/v1/completions",
            headers={"Authorization": f"Bearer {Path('api.key').read_text().strip()}"},
            json={"model": model, "prompt": "Hello " * 70, "max_tokens": 4, "ignore_eos": True},
            trust_env=False,
            timeout=60,
        )
        assert answer.raise_for_status().json()["usage"]["completion_tokens"] == 4

        subprocess.run(shell(f"baton status {url}", b), env=env, check=True)
        report = doctor()
        assert "FAIL" not in report
        assert report.count(": zmq (encrypted TCP), ") == 2
        assert doctor("BATON_CLUSTER_SECRET=another-long-secret").count("another secret") == 2
        run(f"ip -{version} rule add ipproto tcp sport 7001 blackhole", b)
        assert re.search("FAIL  decode.*port 7001 of .* is blocked", doctor())

        wrong = local('baton both "$MODEL" --host 0.0.0.0 --advertise-host 10.0.0.9')
        lost = processes.start("misnamed", shell(wrong, b), env)
        wait_for(lambda: "is ready" in lost.log(), START_SECONDS)
        wait_for(lambda: re.search("FAIL  both.*nothing answers.*\n.*--advertise-host", doctor()))


if __name__ == "__main__":
    main(*sys.argv[1:])
