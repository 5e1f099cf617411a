"""`baton.trainer.WeightSender`: sends a trainer's weights to a server, with no need for vLLM."""

import base64
import json
import pickle
import socket
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from baton.services.router.weights.calls import CALL_SECONDS
from baton.services.worker.weights.groups import GlooGroup
from baton.services.worker.weights.mapped import card_uuid


class WeightSender:
    """Broadcasts with gloo from `host`, an address of this machine that the workers can reach.

    With `ipc`, workers on the same card read the tensors where they lie instead.
    """

    def __init__(
        self, url: str, admin_key: str | None = None, *, host: str = "127.0.0.1", ipc: bool = False
    ) -> None:
        self._url, self._host, self._ipc = url.rstrip("/"), host, ipc
        self._headers = {"Content-Type": "application/json"}
        if admin_key:
            self._headers["Authorization"] = f"Bearer {admin_key}"
        self._group: GlooGroup | None = None
        self._size = 0

    def send(self, tensors: Iterable[tuple[str, Tensor]]) -> str:
        """Sends the tensors as the server's new weights, and returns the new `system_fingerprint`.

        After a RuntimeError, it may be called again.
        """
        named = {name: tensor.detach().contiguous() for name, tensor in tensors}
        info = {
            "names": list(named),
            "dtype_names": [str(each.dtype).removeprefix("torch.") for each in named.values()],
            "shapes": [list(each.shape) for each in named.values()],
        }
        try:
            (self._share if self._ipc else self._broadcast)(list(named.values()), info)
            answer = self._call("POST", "/finish_weight_update")
        except BaseException:
            self._leave()
            raise
        if answer["failed"]:  # such as a worker that has restarted, and is in no group
            self._leave()
        return str(answer["system_fingerprint"])

    def _share(self, tensors: list[Tensor], info: dict[str, Any]) -> None:
        handles = [{card_uuid(each.device): reduce_tensor(each)[1]} for each in tensors]  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
        info["ipc_handles_pickled"] = base64.b64encode(pickle.dumps(handles, 4)).decode()
        self._call("POST", "/start_weight_update")
        self._call("POST", "/update_weights", update_info=info)

    def _broadcast(self, tensors: list[Tensor], info: dict[str, Any]) -> None:
        size = 1 + self._call("GET", "/get_world_size")["world_size"]
        if not (self._group and size == self._size):
            self._join(size)
        self._call("POST", "/start_weight_update")
        self._beside("/update_weights", lambda: self._send_all(tensors), update_info=info)

    def _send_all(self, tensors: list[Tensor]) -> None:
        for each in filter(Tensor.numel, tensors):
            assert self._group is not None
            self._group.broadcast(each.cpu().view(-1).view(torch.uint8), 0)

    def _join(self, size: int) -> None:
        self._leave()
        family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
        listener = socket.create_server((self._host, 0), family=family)
        port = listener.getsockname()[1]
        info = {"master_address": self._host, "master_port": port, "backend": "gloo"}

        def join() -> None:
            self._group, self._size = GlooGroup(self._host, port, 0, size, listener.detach()), size

        info |= {"rank_offset": 1, "world_size": size}
        self._beside("/init_weight_transfer_engine", join, init_info=info)

    def _beside(self, path: str, collective: Callable[[], None], **body: object) -> None:
        """Runs a collective beside the request that has the workers take part in it."""
        pool = ThreadPoolExecutor(2)
        try:
            parts = [pool.submit(self._call, "POST", path, **body), pool.submit(collective)]
            for part in as_completed(parts):
                part.result()
        finally:
            pool.shutdown(wait=False)

    def _leave(self) -> None:
        group, self._group = self._group, None
        if group:
            group.close()

    def _call(self, method: str, path: str, **body: object) -> Any:
        data = json.dumps(body).encode() if body else None
        request = Request(self._url + path, data, self._headers, method=method)
        try:
            with urlopen(request, timeout=CALL_SECONDS) as response:
                return json.load(response)
        except HTTPError as error:
            with error:
                raise RuntimeError(f"{path}: {error.code} {error.read().decode()}") from None
