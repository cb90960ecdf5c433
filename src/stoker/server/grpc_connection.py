"""A gRPC client's connection, on the event loop. nghttp2 does all of HTTP/2.

grpcio's server would pass each call through other threads several times. Here one read brings many
calls, and the answers of one turn of the loop leave in one write.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from typing import Any

import ngh2

from stoker.server.grpc_call import FIELD_OVERHEAD, MAX_HEADER_BYTES, GrpcCall
from stoker.server.grpc_slicer import Slicer

_WRITE_BYTES = 2**18
_CONNECTION_WINDOW = 2**28  # bytes; far more than a stream's, so a stalled one holds up no other
_SETTINGS: dict[int, int] = {
    ngh2.Setting.MAX_CONCURRENT_STREAMS: 2**14,  # more calls wait in the client
    ngh2.Setting.INITIAL_WINDOW_SIZE: 2**22,
    ngh2.Setting.MAX_FRAME_SIZE: 2**18,
    ngh2.Setting.NO_RFC7540_PRIORITIES: 1,  # or nghttp2 ignores the priority that a call sets
}
# Past this, ngh2 can only close the connection. Up to it, one call is refused.
_FATAL_HEADER_BYTES = 2 * MAX_HEADER_BYTES
# A gateway sends all of its traffic over a few connections, and ends many of its calls by a reset.
_CONFIGURATION = ngh2.Configuration(
    auto_window_update=False,
    stream_reset_rate_limit=(2**16, 2**14),
    glitch_rate_limit=(2**16, 2**14),
    max_inbound_header_list_size=_FATAL_HEADER_BYTES,
    max_inbound_header_count=_FATAL_HEADER_BYTES // FIELD_OVERHEAD,
    max_continuations=_FATAL_HEADER_BYTES // 2**11,  # in frames of an eighth of the default size
)


class GrpcConnection(asyncio.Protocol):
    def __init__(
        self,
        begin: Callable[[GrpcCall], None],
        others: set["GrpcConnection"],
        client_timeout: float,
    ) -> None:
        """`begin` starts a call's handler. The connection is among `others` while it is open."""
        self.loop = asyncio.get_running_loop()
        self.h2 = ngh2.Connection(ngh2.Role.SERVER, _CONFIGURATION)
        self.client_timeout = client_timeout
        self.calls: dict[int, GrpcCall] = {}  # by stream, until that closes
        self._begin = begin
        self._others = others
        self._slicer = Slicer()
        self._context = Context()  # so that no call inherits another's request id
        self._unwanted: set[int] = set()  # streams that are answered, but still open to the client
        self._flushed: asyncio.Event | None = None
        self._is_due = self._is_paused = self._is_closed = False

    @property
    def is_busy(self) -> bool:
        return bool(self.calls) or self._transport.get_write_buffer_size() > 0

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport
        self._others.add(self)
        self._greeting = self.loop.call_later(self.client_timeout, self.close)
        self.h2.initiate_connection(_SETTINGS)
        self.h2.set_local_window_size(_CONNECTION_WINDOW)
        self._flush()

    def connection_lost(self, exc: Exception | None) -> None:
        self._others.discard(self)
        self._greeting.cancel()
        self._end_calls()

    def data_received(self, data: bytes) -> None:
        for piece in self._slicer.cut(data):
            if self._is_closed:
                return
            try:
                self.h2.receive_data(piece)
            except ngh2.NGH2Error:  # it is no HTTP/2, or is past one of nghttp2's limits
                self.close()
                return
            self._handle_events()
        if not self._is_closed and (self.h2.want_write or self._unwanted):
            self.flush_soon()

    def pause_writing(self) -> None:
        self._is_paused = True

    def resume_writing(self) -> None:
        self._is_paused = False
        self.flush_soon()

    def flush_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            self.loop.call_soon(self._flush, context=self._context)

    async def flushed(self) -> None:
        """Returns after the next attempt to write."""
        self._flushed = self._flushed or asyncio.Event()
        await self._flushed.wait()

    def make_room(self, call: GrpcCall) -> None:
        """Lets the client send as many bytes again as the call has been holding."""
        count, call.num_held = call.num_held, 0
        if count and not self._is_closed:
            with suppress(ngh2.StreamUnavailableError):
                self.h2.acknowledge_received_data(count, call.stream_id)
            if self.h2.want_write:
                self.flush_soon()

    def on_finish(self, call: GrpcCall) -> None:
        if call.num_held:
            self.make_room(call)
        if not call.has_all_input:
            self._unwanted.add(call.stream_id)
        self.flush_soon()

    def say_goodbye(self) -> None:
        """The client opens no more calls here, and those that it has go on."""
        if not self._is_closed:
            self.h2.send_goaway()
            self._flush()

    def close(self) -> None:
        self._flush()
        self._end_calls()
        self._transport.abort()

    def _end_calls(self) -> None:
        self._is_closed = True
        while self.calls:
            self.calls.popitem()[1].cancel()

    def _handle_events(self) -> None:
        for event in self.h2.events():
            if isinstance(event, ngh2.RequestReceived):
                call = GrpcCall(self, event.stream_id, event.headers)
                self.calls[event.stream_id], call.has_all_input = call, event.end_stream
                self._begin(call)
            elif isinstance(event, ngh2.DataReceived):
                self.calls[event.stream_id].receive(event.data, event.end_stream)
            elif isinstance(event, ngh2.StreamClosed):
                if closed := self.calls.pop(event.stream_id, None):
                    closed.cancel()
                    if closed.num_held:
                        self.make_room(closed)
            elif isinstance(event, ngh2.TrailersReceived):
                self.calls[event.stream_id].receive(b"", True)
            elif isinstance(event, ngh2.SettingsReceived):
                self._greeting.cancel()
            elif isinstance(event, ngh2.ConnectionClosed):
                self._end_calls()
                self._transport.close()
                return

    def _reset_unwanted(self) -> bool:
        """Tells the client to stop sending where the status has left. False if there is none."""
        # ngh2 drops the part of a frame that it has when the stream closes, and never gives that
        # room back to the connection. So a reset must leave at once, and between frames.
        if self._is_paused or self._slicer.is_within_frame:
            return False
        self._unwanted &= self.calls.keys()
        done = {each for each in self._unwanted if self._has_sent_status(each)}
        for stream_id in done:
            self.h2.reset_stream(stream_id, ngh2.ErrorCode.NO_ERROR)
        self._unwanted -= done
        return bool(done)

    def _has_sent_status(self, stream_id: int) -> bool:
        """After a flush. nghttp2 holds trailers back while a window is shut, as it does data."""
        window = min(self.h2.remote_window_size, self.h2.stream_remote_window_size(stream_id))
        return window > 0 and not self.h2.queued_body_size(stream_id)

    def _flush(self) -> None:
        self._is_due = False
        while not (self._is_closed or self._is_paused or self._transport.is_closing()):
            try:
                data = self.h2.data_to_send(_WRITE_BYTES)
            except ngh2.NGH2Error:
                self._end_calls()
                self._transport.abort()
                break
            if data:
                self._transport.write(data)
            self._handle_events()
            if len(data) < _WRITE_BYTES and not (self._unwanted and self._reset_unwanted()):
                break
        if self._flushed is not None:
            self._flushed.set()
            self._flushed = None
