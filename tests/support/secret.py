"""The default cluster secret, for tests that speak to services or stand in for them."""

import zmq
import zmq.asyncio

from baton.proto.secret import secure_client
from baton.services.common.settings import ClusterSettings


def default_secret():
    return ClusterSettings().secret()


def worker_socket():
    """An asyncio ROUTER that services with the default secret can connect to."""
    socket = zmq.asyncio.Context.instance().socket(zmq.ROUTER)
    if secret := default_secret():
        secure_client(socket, secret)  # both ends have the same key pair
        socket.curve_server = True
    return socket
