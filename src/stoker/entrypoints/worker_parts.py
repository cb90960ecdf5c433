"""Moved to `Server`."""

from stoker.entrypoints.server import Server

add_tensor_worker = Server.add_tensor_worker
