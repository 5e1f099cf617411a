"""Imports what a gateway or a worker needs, once, and forks a process for each request.

`forks.py` runs it as `python -m tests.support.fork_server KIND DESCRIPTOR`.
"""

import contextlib
import ctypes
import gc
import importlib
import itertools
import json
import math
import os
import pkgutil
import runpy
import socket
import subprocess
import sys
import tempfile

from tests.support.kernel_cache import share_compiled_kernels

_MESSAGE_BYTES = 2**17
_RANK_FLAGS = ("--tensor-parallel-size", "--pipeline-parallel-size", "--data-parallel-size")
_LIBRARIES = (  # what a service imports only when it loads a model
    "numpy.ma",
    "numpy.random",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.configuration_llama",
    "transformers.tokenization_utils_tokenizers",
    "typer._adapters",
)


def _preload(kind):
    gc.disable()  # imports leave next to no garbage
    if kind == "gateway":
        from baton.services.common.no_torch import keep_torch_out

        keep_torch_out()
        names = ["baton.services.gateway.main", "baton.models.towers.registry", "pydantic.v1"]
    else:
        package = importlib.import_module("baton.services.worker")
        modules = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
        names = [*(module.name for module in modules), "transformers.activations"]
        with contextlib.suppress(ModuleNotFoundError):  # a GPU's host can do without llvmlite
            importlib.import_module("baton.kernels.backend").cpu_kernels()
        share_compiled_kernels()
    for name in ("baton.cli", *names):
        importlib.import_module(name)
    for name in _LIBRARIES:
        with contextlib.suppress(ModuleNotFoundError):  # other releases have other modules
            importlib.import_module(name)
    gc.freeze()  # or a collection in a fork would copy every page
    gc.enable()


def _serve(channel):
    """Returns only in a fork, with its request. The server ends when its client has gone."""
    channel.send(b"ready")
    while True:
        message, descriptors, _, _ = socket.recv_fds(channel, _MESSAGE_BYTES, 1)
        if not message:
            os._exit(0)
        request = json.loads(message)
        reader, writer = os.pipe()
        # Two forks, so that the second is an orphan, which the client adopts.
        if not (middle := os.fork()):
            if pid := os.fork():
                os.setpgid(pid, request["group"])
                os.write(writer, b"%d" % pid)
                os._exit(0)
            os.close(reader)
            os.close(writer)
            channel.close()
            return request, descriptors[0]
        os.close(writer)
        os.waitpid(middle, 0)
        channel.send(os.read(reader, 32) or b"failed")
        os.close(reader)
        os.close(descriptors[0])


def _become(request, output):
    """Gives this fork the state of a new process, and runs its command."""
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    os.chdir(request["folder"])
    if request["network"]:
        with open(f"/proc/{request['network']}/ns/net") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    os.environ.update(request["env"])
    sys.path[1:1] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    tempfile.tempdir = None
    _run(_fork_ranks(request["words"]))


def _fork_ranks(words):
    """Forks a worker's further ranks now, before it has threads. They wait for its `Popen`.

    Returns the module and arguments to run: `words` in the worker, and its command in a rank.
    """
    values = dict(itertools.pairwise(words))
    waiting = []
    ranks = math.prod(int(values.get(flag, 1)) for flag in _RANK_FLAGS)
    for _ in range(ranks // int(values.get("--nnodes", 1)) - 1):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if not (pid := os.fork()):
            for channel in (ours, *(channel for _, channel in waiting)):
                channel.close()
            with theirs:
                module, descriptors, _, _ = socket.recv_fds(theirs, _MESSAGE_BYTES, 1)
            if not module:  # the worker has ended without starting it
                os._exit(0)
            return [module.decode(), str(descriptors[0])]
        theirs.close()
        waiting.append((pid, ours))

    class Popen(subprocess.Popen):
        def _execute_child(self, command, executable, preexec_fn, close_fds, pass_fds, *rest):
            if not (waiting and pass_fds and command[-3] == "-m"):  # not `-m MODULE DESCRIPTOR`
                super()._execute_child(command, executable, preexec_fn, close_fds, pass_fds, *rest)
                return
            (self.pid, channel), self._child_created = waiting.pop(0), True
            with channel:
                socket.send_fds(channel, [command[-2].encode()], pass_fds)

    if waiting:
        subprocess.Popen = Popen
    return words


def _run(words):
    sys.modules["numpy.random"].seed()  # `random` seeds itself after a fork
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    sys.argv = words
    if words[0] != "baton":
        sys.modules.pop(words[0], None)  # or `runpy` warns that it has been imported
    runpy.run_module(words[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _preload(sys.argv[1])
    _become(*_serve(socket.socket(fileno=int(sys.argv[2]))))
