"""The selectors of dispatch.py: by prefix cache for generation, and by load for all else."""

import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, product
from typing import TypeVar

from stoker.protocol.errors import RequestError, StokerError
from stoker.protocol.generator import ModelCard
from stoker.protocol.kv_transfer import PLAN_HEADER, TransferPlan
from stoker.protocol.request import GenerationRequest, Prompt
from stoker.router.dispatch import Placement, Shortlist, all_lowest
from stoker.router.fleet.served_models import ServedModel
from stoker.router.fleet.worker import RequestKind, Worker
from stoker.router.image_estimates import takes_images
from stoker.router.placement.balancer import Balancer
from stoker.router.placement.kv_index.keys import PromptKeys
from stoker.router.placement.lease import Lease, RequestInfo
from stoker.router.placement.loading import prefer_loaded
from stoker.router.tokenization import Prediction, TokenizedPrompts, predict
from stoker.utils.lanes import LARGE, in_lane

W = TypeVar("W", Worker, ServedModel)

_TURNS = count(1)  # orders choices in time, so that equally loaded workers take turns


def supporting(unsupported_params: Mapping[W, str | None], where: str = "") -> list[W]:
    """The keys that have no unsupported parameter. Raises RequestError if every key has one."""
    capable = [each for each, param in unsupported_params.items() if param is None]
    if unsupported_params and not capable:
        first, param = next(iter(unsupported_params.items()))
        raise RequestError(
            f"this model's {first.kind} workers do not support {param}{where}", param
        )
    return capable


@dataclass(frozen=True)
class LoadSelector:
    """Chooses the worker that has the least work of the request's kind in flight."""

    workers: Callable[[], Iterable[Worker]]  # those that can serve the request now
    kind: RequestKind
    size: int | None  # in the unit of `InFlight.size`; None for a request too small to count
    model: str | None = None  # workers that have it loaded come first

    async def select(self, shortlist: Shortlist) -> Placement | None:
        workers = shortlist(self.workers())
        if self.model is not None:
            workers = prefer_loaded(workers, self.model)
        if (worker := min(workers, key=self.cost, default=None)) is None:
            return None
        worker.in_flight[self.kind].last_turn = next(_TURNS)
        self._count(worker, 1)
        return Placement(worker, partial(self._count, worker, -1))

    def cost(self, worker: Worker) -> tuple[bool, float, int]:
        in_flight = worker.in_flight[self.kind]
        load: float = in_flight.size
        if self.kind == "other":  # which has no measure of its own, so all work counts
            loads = (target.load for target in worker.targets)
            load = sum(each.num_sequences + each.num_other_sequences for each in loads)
            load += sum(each.num_requests for each in worker.in_flight.values())
        return worker.is_suspect, load, in_flight.last_turn

    def _count(self, worker: Worker, sign: int) -> None:
        if self.size is not None:
            worker.in_flight[self.kind].num_requests += sign
            worker.in_flight[self.kind].size += sign * self.size


@dataclass(frozen=True)
class GenerationPlacement(Placement):
    served: ServedModel
    lease: Lease

    @property
    def headers(self) -> dict[str, str]:
        """Tell the worker the data-parallel rank, if it has several, and where blocks are."""
        headers = {}
        if len(self.served.targets) > 1:
            headers["x-data-parallel-rank"] = str(self.lease.target.rank)
        if (plan := self.lease.plan) != TransferPlan():
            headers[PLAN_HEADER] = self.worker.signed(plan)
        return headers


class GenerationSelector:
    """Tokenises one request as each worker would, and has the balancer choose among them.

    The tokens are kept, for when the request has to be placed again.
    """

    def __init__(self, served_models: Callable[[], list[ServedModel]], balancer: Balancer) -> None:
        """`served_models` gives the request's model on each worker that is up, loaded or not."""
        self._served_models = served_models
        self._balancer = balancer
        self._tokens: dict[Hashable, list[Prediction] | None] = {}  # by tokenizer
        self._keys: dict[Hashable, list[PromptKeys]] = {}  # by tokenizer, adapter and progress

    async def select(
        self, request: GenerationRequest, shortlist: Shortlist
    ) -> GenerationPlacement | None:
        """A model is loaded only if no worker that has it loaded can take the request."""
        known = None
        # A model that is loaded or unloaded during an await can be missed in both of its states.
        while known != (known := self._served_models()):
            for is_loaded in (True, False):
                if placement := await self._select(request, shortlist, is_loaded):
                    return placement
        return None

    async def _select(
        self, request: GenerationRequest, shortlist: Shortlist, is_loaded: bool
    ) -> GenerationPlacement | None:
        capable = self._capable(request, is_loaded)
        # Workers come and go during an await, so the list is only final once nothing is missing.
        while missing := [each for each in capable if each.tokenizer.key not in self._tokens]:
            await self._tokenize(request, missing)
            capable = self._capable(request, is_loaded)

        tokenized = partial(self.tokenized, request)
        if request.progress:
            capable = [s for s in capable if _can_continue(request, s, tokenized(s))]
        if request.has_images:
            capable = all_lowest(capable, lambda served: _image_doubts(served, tokenized(served)))
        # A worker with too short a context is no stand-in for a full one: it would answer 400.
        capable = all_lowest(capable, lambda served: _excess_tokens(request, tokenized(served)))
        params = request.params
        info = RequestInfo(request.num_choices, params.max_tokens, params.prompt_logprobs is None)
        return self._place(
            capable, shortlist, lambda s: self._prompt_keys(request, s, _card(s, request)), info
        )

    async def select_without_prompt(self, shortlist: Shortlist) -> GenerationPlacement | None:
        """For a gateway's request whose body the router cannot read."""
        return self._place(self._served_models(), shortlist, lambda _: (), RequestInfo())

    def tokenized(self, request: GenerationRequest, served: ServedModel) -> TokenizedPrompts:
        """The prompts as `select` has tokenised them for that worker."""
        predicted = self._tokens[served.tokenizer.key]
        return TokenizedPrompts(
            served.tokenizer,
            None if predicted is None else [each.token_ids for each in predicted],
            _card(served, request).max_model_len,
            any(each.is_estimate for each in predicted or ()),
        )

    def _place(
        self,
        capable: list[ServedModel],
        shortlist: Shortlist,
        prompt_keys: Callable[[ServedModel], Sequence[PromptKeys]],
        info: RequestInfo,
    ) -> GenerationPlacement | None:
        workers = set(shortlist(served.worker for served in capable))
        owners = {target: s for s in capable if s.worker in workers for target in s.targets}
        if not owners:
            return None
        if not all(served.is_loaded for served in owners.values()):
            first = next(iter(owners.values()))
            workers = set(prefer_loaded(list(workers), first.names[0]))
            owners = {target: s for target, s in owners.items() if s.worker in workers}
        prompts = {target: prompt_keys(served) for target, served in owners.items()}
        # One that is full, or has failed this request, can still send what it holds.
        others = {
            target: prompt_keys(served)
            for served in capable
            for target in served.targets
            if target.transfer and target not in owners and not served.worker.is_suspect
        }
        lease = self._balancer.place(prompts, info, time.monotonic(), others)
        served = owners[lease.target]
        served.worker.num_started += info.num_sequences
        return GenerationPlacement(
            served.worker, lambda: lease.close(time.monotonic()), served, lease
        )

    def _capable(self, request: GenerationRequest, is_loaded: bool) -> list[ServedModel]:
        unsupported = {s: s.remote.unsupported_param(request) for s in self._served_models()}
        if request.progress:  # a worker has accepted it, so the client is not at fault
            capable = [served for served, param in unsupported.items() if param is None]
        else:
            capable = supporting(unsupported, " in such a request")
        return [served for served in capable if served.is_loaded == is_loaded]

    def _prompt_keys(
        self, request: GenerationRequest, served: ServedModel, card: ModelCard
    ) -> list[PromptKeys]:
        lora_name, digest = card.name if card.parent else None, card.adapter_digest
        # What a lone choice has generated may be cached too, if its worker has handed it over.
        resumed = request.progress.get(0) if request.num_choices == 1 else None
        output = resumed.token_ids if resumed else []
        if (key := (served.tokenizer.key, lora_name, digest, len(output))) not in self._keys:
            prompts = self._tokens[served.tokenizer.key] or ()
            self._keys[key] = [
                PromptKeys(
                    ids + output if output else ids,
                    lora_name,
                    request.cache_salt,
                    digest,
                    images,
                    is_estimate,
                )
                for ids, images, is_estimate in prompts
            ]
        return self._keys[key]

    async def _tokenize(self, request: GenerationRequest, missing: list[ServedModel]) -> None:
        """With the first tokenizer of `missing`. Some ask their worker, so the least busy does."""
        key = missing[0].tokenizer.key
        alike = [served for served in missing if served.tokenizer.key == key]
        tokenizer = min(alike, key=lambda served: served.targets[0].load.num_requests).tokenizer
        limit = max(_card(served, request).max_model_len or 0 for served in alike) or None
        card = _card(alike[0], request)  # now, since an adapter may be unloaded during the await

        async def kept(prompt: Prompt) -> Prediction:
            whole = await predict(tokenizer, prompt, limit, request.truncation)
            return whole._replace(token_ids=request.truncate(whole.token_ids, limit))

        try:
            self._tokens[key] = [await kept(prompt) for prompt in request.prompts]
        except StokerError:  # the worker has the last word on what is wrong with a request
            self._tokens[key] = None
        if (size := sum(len(each.token_ids) for each in self._tokens[key] or ())) > LARGE:
            await _hash_off_loop(self._prompt_keys(request, alike[0], card), alike, size)


async def _hash_off_loop(prompts: list[PromptKeys], alike: list[ServedModel], size: int) -> None:
    """Computes block keys ahead of the balancer, which would do it on the event loop.

    The slow ones are a Stoker worker's own block hashes.
    """
    block_sizes = {target.block_size for served in alike for target in served.targets}
    hash_only = {False, any(served.kind == "stoker" for served in alike)}
    wanted = list(product(prompts, product(filter(None, block_sizes), hash_only)))
    await in_lane(size, lambda: [prompt.keys(*scheme) for prompt, scheme in wanted])


def _card(served: ServedModel, request: GenerationRequest) -> ModelCard:
    return served.worker.models[request.model or ""]


def _can_continue(
    request: GenerationRequest, served: ServedModel, tokenized: TokenizedPrompts
) -> bool:
    digest = _card(served, request).adapter_digest
    is_same = all(part.adapter_digest == digest for part in request.progress.values())
    return is_same and served.remote.can_continue(request, tokenized)


def _image_doubts(served: ServedModel, tokenized: TokenizedPrompts) -> tuple[bool, bool]:
    """Workers of one model may differ in whether they take images, and in how many."""
    if served.kind != "stoker":
        return False, False
    return not takes_images(served.tokenizer.renderer), tokenized.real_tokens is None


def _excess_tokens(request: GenerationRequest, tokenized: TokenizedPrompts) -> int:
    """Tokens by which the request exceeds the worker's context length."""
    if tokenized.max_model_len is None or not tokenized.real_tokens:
        return 0
    needed = max(map(len, tokenized.real_tokens)) + (request.params.max_tokens or 1)
    return max(needed - tokenized.max_model_len, 0)
