"""Finds the workers that can take one request, and has the balancer choose among them."""

import time
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from itertools import product
from typing import NamedTuple

from stoker.protocol.errors import RequestError, StokerError
from stoker.protocol.generator import ModelCard
from stoker.protocol.request import GenerationRequest
from stoker.router.fleet.worker import Service, Worker
from stoker.router.placement.balancer import Balancer, Demand, Ticket
from stoker.router.placement.kv_index.keys import PromptKeys
from stoker.router.readers import Reading
from stoker.utils.lanes import LARGE, in_lane


class Placement(NamedTuple):
    service: Service
    ticket: Ticket
    reading: Reading


class Dispatch:
    """Remembers the request's tokens, for when it has to be placed again."""

    def __init__(self, services: Callable[[], list[Service]], balancer: Balancer) -> None:
        """`services` gives those that are up and have the request's model."""
        self._services = services
        self._balancer = balancer
        self._tokens: dict[Hashable, list[list[int]] | None] = {}  # by reader
        self._keys: dict[Hashable, list[PromptKeys]] = {}  # by reader and adapter

    async def place(
        self,
        request: GenerationRequest,
        failures: Mapping[Worker, int],
        allows: Callable[[Worker], bool],
    ) -> Placement | None:
        """The caller must close the ticket."""
        services = self._capable(request)
        # Workers come and go during an await, so the list is only final once nothing is missing.
        while unread := [each for each in services if each.reader.key not in self._tokens]:
            await self._read(request, unread)
            services = self._capable(request)

        readings = {
            service: Reading(
                service.reader,
                self._tokens[service.reader.key],
                _card(service, request).max_model_len,
            )
            for service in services
        }
        if request.progress:
            services = [s for s in services if s.remote.can_continue(request, readings[s])]
        # A worker with too short a context is no stand-in for a full one: it would answer 400.
        services = _best(services, lambda service: _shortfall(request, readings[service]))
        if not (services := [service for service in services if allows(service.worker)]):
            return None
        services = _best(services, lambda service: service.worker.is_suspect)
        services = _best(services, lambda service: failures.get(service.worker, 0))

        candidates, owners = {}, {}
        for service in services:
            keys = self._prompt_keys(request, service)
            for target in service.targets:
                candidates[target], owners[target] = keys, service
        params = request.params
        demand = Demand(request.num_choices, params.max_tokens, params.prompt_logprobs is None)
        ticket = self._balancer.place(candidates, demand, time.monotonic())
        service = owners[ticket.target]
        service.worker.num_started += request.num_choices
        return Placement(service, ticket, readings[service])

    def _prompt_keys(self, request: GenerationRequest, service: Service) -> list[PromptKeys]:
        lora_name = request.model if _card(service, request).parent else None
        if (group := (service.reader.key, lora_name)) not in self._keys:
            prompts = self._tokens[service.reader.key] or ()
            self._keys[group] = [PromptKeys(ids, lora_name, request.cache_salt) for ids in prompts]
        return self._keys[group]

    def _capable(self, request: GenerationRequest) -> list[Service]:
        refusals = {service: service.remote.refusal(request) for service in self._services()}
        capable = [service for service, refusal in refusals.items() if refusal is None]
        if refusals and not capable and not request.progress:
            service, param = next(iter(refusals.items()))
            raise RequestError(
                f"this model's {service.remote.kind} workers do not support {param} in such a "
                "request",
                param,
            )
        return capable

    async def _read(self, request: GenerationRequest, services: list[Service]) -> None:
        """For the first of these readers. Some ask their worker, so the least busy is used."""
        key = services[0].reader.key
        alike = [service for service in services if service.reader.key == key]
        reader = min(alike, key=lambda service: service.targets[0].load.num_requests).reader
        limit = max(_card(service, request).max_model_len or 0 for service in alike) or None
        read = partial(reader.read, max_tokens=limit, truncation=request.truncation)
        try:
            self._tokens[key] = [
                request.truncate(await read(prompt), limit) for prompt in request.prompts
            ]
        except StokerError:  # the worker has the last word on what is wrong with a request
            self._tokens[key] = None
        if (size := sum(map(len, self._tokens[key] or ()))) > LARGE:
            await self._hash_ahead(self._prompt_keys(request, alike[0]), alike, size)

    async def _hash_ahead(self, prompts: list[PromptKeys], alike: list[Service], size: int) -> None:
        """Placing would do it on the event loop. A Stoker worker's own hashes are the slow ones."""
        sizes = {target.block_size for service in alike for target in service.targets}
        kinds = {False, any(service.remote.kind == "stoker" for service in alike)}
        wanted = list(product(prompts, filter(None, sizes), kinds))
        await in_lane(size, lambda: [each.keys(block, kind) for each, block, kind in wanted])


def _card(service: Service, request: GenerationRequest) -> ModelCard:
    return service.worker.models[request.model or ""]


def _shortfall(request: GenerationRequest, reading: Reading) -> int:
    """Tokens by which the request exceeds the worker's context length."""
    if reading.max_model_len is None or not reading.real_tokens:
        return 0
    needed = max(map(len, reading.real_tokens)) + (request.params.max_tokens or 1)
    return max(needed - reading.max_model_len, 0)


def _best(services: list[Service], penalty: Callable[[Service], int]) -> list[Service]:
    penalties = [penalty(service) for service in services]
    lowest = min(penalties, default=0)
    return [each for each, value in zip(services, penalties, strict=True) if value == lowest]
