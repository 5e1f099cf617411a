"""A rank's end of the transfers of towers' outputs. They have a pool and a data socket apart."""

from collections.abc import Callable
from functools import cached_property

from baton.engine.media.tower_runner import TowerRunner
from baton.kernels.backend import kernels_for
from baton.kv_transfer.connectors.base import Options, encryption_secret
from baton.kv_transfer.pool import Pool
from baton.kv_transfer.port import Port, data_socket
from baton.proto.kv import Endpoint
from baton.proto.ranks import Event
from baton.proto.secret import GuardedSocket
from baton.services.common.settings import ClusterSettings, WorkerSettings
from baton.services.worker.addresses import listen


def open_data_socket(
    cluster: ClusterSettings, settings: WorkerSettings, advertised_host: str, port: int
) -> tuple[GuardedSocket, Options]:
    """Binds a data socket, and returns it with the options for its `Port`."""
    socket = data_socket(encryption_secret(cluster.secret(), cluster.encrypt_kv, advertised_host))
    return socket, Options(
        address=listen(socket, settings.host, port, advertised_host),
        connector=settings.kv_connector,
        timeout=cluster.peer_timeout,
        secret=cluster.secret(),
        encrypt=cluster.encrypt_kv,
        require_rdma=settings.require_rdma,
    )


class MediaPort:
    """A rank's port for transfers of towers' outputs.

    Its connectors are set up at the first use of `port`, so only in a fleet with encoders.
    """

    def __init__(
        self,
        towers: TowerRunner,
        socket: GuardedSocket,
        options: Options,
        rank: int,
        notify: Callable[[Event], None],
    ) -> None:
        self._pool = Pool(towers.cache, kernels_for(towers.device))
        self._arguments = socket, options, rank, notify
        self.endpoint = Endpoint(options.address, self._pool.parts)

    @cached_property
    def port(self) -> Port:
        return Port(self._pool, *self._arguments)
