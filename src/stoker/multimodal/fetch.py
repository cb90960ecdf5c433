"""Fetches a conversation's images from the hosts that the operator allows, as data URLs.

The front end that a client talks to does so once, and any worker then sees the same bytes.
"""

import asyncio
from base64 import b64encode
from collections import Counter
from collections.abc import Collection
from typing import TYPE_CHECKING, TypeVar

import msgspec

from stoker.multimodal.image import MAX_IMAGE_BYTES
from stoker.protocol.errors import RequestError, first_line
from stoker.protocol.image_parts import (
    Part,
    image_parts,
    is_remote_url,
    replace_images,
    source_of,
)
from stoker.protocol.request import ChatPrompt, GenerationRequest, Prompt
from stoker.utils.lanes import off_loop_if_large
from stoker.version import VERSION

if TYPE_CHECKING:
    from aiohttp import ClientResponse, ClientSession

P = TypeVar("P", bound=Prompt)

# These three are for all of a prompt's images. The bytes still fit what a router may relay.
MAX_FETCHED_BYTES, MAX_FETCHED_IMAGES, FETCH_SECONDS = MAX_IMAGE_BYTES, 100, 20
MAX_REDIRECTS = 5

_MAX_PROMPTS_AT_ONCE, _CONNECTIONS_PER_PROMPT = 32, 8
_MAX_URL_LENGTH = 2**13
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"User-Agent": f"Stoker/{VERSION}", "Accept-Encoding": "identity"}
_MEDIA_TYPES = {b"\x89PN": "png", b"\xff\xd8\xff": "jpeg", b"GIF": "gif", b"RIF": "webp"}


class ImageFetcher:
    """Belongs to one event loop. Without `domains` it leaves URLs as they are, for the model."""

    def __init__(self, domains: Collection[str] = ()) -> None:
        self._domains = frozenset(domains)
        self._slots = asyncio.Semaphore(_MAX_PROMPTS_AT_ONCE)

    async def inline_request(self, request: GenerationRequest) -> GenerationRequest:
        if not (self._domains and request.has_images):
            return request
        prompts = [await self.inline(prompt) for prompt in request.prompts]
        return msgspec.structs.replace(request, prompts=prompts)

    async def inline(self, prompt: P) -> P:
        if not (self._domains and isinstance(prompt, ChatPrompt)):
            return prompt
        sources = list(map(source_of, image_parts(prompt.messages)))
        if not (uses := Counter(filter(is_remote_url, sources))):
            return prompt
        if uses.total() > MAX_FETCHED_IMAGES:
            raise RequestError(
                f"the prompt has {uses.total()} images to fetch; the limit is {MAX_FETCHED_IMAGES}",
                "messages",
            )
        names = {url: f"image {sources.index(url) + 1}" for url in uses}
        files = await self._fetch_all(_Downloads(self._domains, names, uses))
        size = sum(map(len, files.values()))
        urls = await off_loop_if_large(size, lambda: {u: _data_url(f) for u, f in files.items()})

        def inlined(part: Part) -> Part:
            if not is_remote_url(source := source_of(part)):
                return part
            given = part["image_url"] if isinstance(part["image_url"], dict) else {}
            return part | {"image_url": given | {"url": urls[source]}}

        return msgspec.structs.replace(prompt, messages=replace_images(prompt.messages, inlined))

    async def _fetch_all(self, downloads: "_Downloads") -> dict[str, bytes]:
        try:
            async with asyncio.timeout(FETCH_SECONDS), self._slots:
                return await downloads.run()
        except TimeoutError:
            raise RequestError(
                f"the images were not fetched within the limit of {FETCH_SECONDS} s", "messages"
            ) from None


class _Downloads:
    """One prompt's. An error names an image and a host, but no URL, which may hold a secret."""

    def __init__(self, domains: Collection[str], names: dict[str, str], uses: Counter[str]) -> None:
        self._domains = domains
        self._names = names
        self._uses = uses
        self._num_bytes = 0

    async def run(self) -> dict[str, bytes]:
        import aiohttp

        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=_CONNECTIONS_PER_PROMPT),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers=_HEADERS,
            auto_decompress=False,
            trust_env=False,
        ) as session:
            try:
                async with asyncio.TaskGroup() as group:
                    tasks = {u: group.create_task(self._fetch(session, u)) for u in self._names}
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        return {url: task.result() for url, task in tasks.items()}

    async def _fetch(self, session: "ClientSession", given: str) -> bytes:
        import aiohttp
        from yarl import URL  # aiohttp's parser, so the host that is checked is the one reached

        def refusal(fault: str) -> RequestError:
            return RequestError(f"{self._names[given]} {fault}", "messages")

        if len(given) > _MAX_URL_LENGTH:
            raise refusal(f"has a URL of more than {_MAX_URL_LENGTH} characters that is not data:")
        try:
            url, verb = URL(given), "is at"
            for _ in range(MAX_REDIRECTS + 1):
                host = (url.raw_host or "").lower().removesuffix(".")
                if url.scheme not in ("http", "https") or not host:
                    raise refusal(f"{verb} a URL that is not http: or https:")
                if host not in self._domains:
                    raise refusal(f"{verb} {host!r}, which is not in --allowed-media-domains")
                async with session.get(url, allow_redirects=False) as reply:
                    if reply.status == 200:
                        return await self._read(reply, self._uses[given])
                    if reply.status not in _REDIRECTS or "Location" not in reply.headers:
                        raise refusal(f"cannot be fetched: {host} answered {reply.status}")
                    url, verb = url.join(URL(reply.headers["Location"])), "is redirected to"
        except RequestError:
            raise
        except ValueError:
            raise refusal("has a URL that is not valid") from None
        except (aiohttp.ClientError, OSError) as error:
            is_plain = isinstance(error, aiohttp.ClientConnectorError)
            cause = first_line(error) if is_plain else "the answer is malformed or cut off"
            raise refusal(f"cannot be fetched: {cause}") from None
        raise refusal(f"is redirected more than the limit of {MAX_REDIRECTS} times")

    async def _read(self, reply: "ClientResponse", num_uses: int) -> bytes:
        """The prompt will hold a copy for each use."""
        self._check_size(num_uses * (reply.content_length or 0))
        data = bytearray()
        async for chunk in reply.content.iter_any():
            self._num_bytes += num_uses * len(chunk)
            self._check_size(self._num_bytes)
            data += chunk
        return bytes(data)

    def _check_size(self, num_bytes: int) -> None:
        if num_bytes > MAX_FETCHED_BYTES:
            raise RequestError(
                f"the images to fetch have more than the limit of {MAX_FETCHED_BYTES} bytes",
                "messages",
            )


def _data_url(data: bytes) -> str:
    """Other servers, behind a router, may go by the media type."""
    return f"data:image/{_MEDIA_TYPES.get(data[:3], 'unknown')};base64,{b64encode(data).decode()}"
