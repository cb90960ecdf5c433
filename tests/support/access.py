"""What the tests of keys and origins share."""

FLEET_KEY = "3f9c1a7be0d24c58a6b1f07e92d4c3a85b6e0f17"
OTHER_FLEET_KEY = "9d2e7c40b1a8f35e6c0d9b7a41f2e8c35a0b6d94"
INFER = "/v2/models/same/infer"
TENSORS = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [2], "data": [1, 2]}]}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def status(server, method, path, headers=None):
    """Without reading the body, which may be an endless stream."""
    connection = server.send(method, path, None, headers)
    try:
        return connection.getresponse().status
    finally:
        connection.close()
