"""`envoy.service.ext_proc.v3.ExternalProcessor`."""

from typing import Any

import grpc

from stoker.protocol.errors import StokerError, http_status
from stoker.router.gateway import messages
from stoker.router.gateway.exchange import Exchange, HeldBytes
from stoker.router.gateway.picking import Picker
from stoker.router.gateway.protos import SERVICE, ProcessingRequest
from stoker.server.grpc_server import describe_failure, log_grpc_refusal


def picker_service(picker: Picker) -> grpc.GenericRpcHandler:
    held = HeldBytes()

    async def process(requests: Any, context: Any) -> None:
        async def send(reply: Any) -> None:
            await context.write(reply.SerializeToString())

        exchange = Exchange(picker, held, send)
        try:
            while isinstance(payload := await context.read(), bytes):
                await exchange.handle(ProcessingRequest.FromString(payload))
        except StokerError as error:
            log_grpc_refusal(error, http_status(error))
            await send(messages.refusal(error, exchange.path))
        except grpc.aio.BaseError:
            pass  # the gateway has broken the stream
        except Exception as error:
            await context.abort(*describe_failure(error))
        finally:
            await exchange.close()

    methods: dict[str, Any] = {"Process": grpc.stream_stream_rpc_method_handler(process)}
    return grpc.method_handlers_generic_handler(SERVICE, methods)
