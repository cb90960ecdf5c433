"""Checks a request against the model and turns it into sequences, before the engine sees it."""

import time
from collections.abc import Collection
from random import Random

from stoker.backends.logits import RowLogprobs
from stoker.checkpoint.generation import GenerationDefaults
from stoker.engine.adapters import Adapter
from stoker.engine.images import PromptImages
from stoker.engine.sampler import sampling_seed
from stoker.engine.sequence import Sequence, SequenceGroup
from stoker.engine.tokens import SharedPrompt
from stoker.models.decoder import Decoder
from stoker.models.ops import Model
from stoker.multimodal.placement import PlacedImage
from stoker.protocol.errors import RequestError, UnavailableError
from stoker.protocol.request import (
    ChatPrompt,
    GenerationRequest,
    Progress,
    Prompt,
    TextPrompt,
    TokenPrompt,
    has_images,
)
from stoker.protocol.sampling_params import SamplingParams
from stoker.runtime.generation.output_format import OutputFormats
from stoker.runtime.generation.output_processor import OutputProcessor, PromptView
from stoker.text.renderer import Renderer
from stoker.text.structured_outputs.matcher import LLGuidanceMatcher

# Of prompts, in the answers of all choices but each prompt's first.
MAX_REPEATED_TOKENS = 2**20
MAX_REPEATED_LOGPROBS = 2**17


class InputProcessor:
    """Safe to call from several threads."""

    def __init__(
        self,
        renderer: Renderer,
        defaults: GenerationDefaults,
        max_model_len: int,
        seed: int | None = None,
        model: Model | None = None,
    ) -> None:
        """With a `seed`, requests that bring none repeat in a run that prepares them in order.

        `model` is needed only if the renderer takes images.
        """
        self._model = model
        self.renderer = renderer
        self.defaults = defaults
        self.max_model_len = max_model_len
        self.output_formats = OutputFormats(renderer, defaults.eos_token_ids)
        self._random = None if seed is None else Random(seed)

    def prepare(
        self, request: GenerationRequest, adapter: Adapter | None = None
    ) -> list[OutputProcessor]:
        arrived_at = time.monotonic()
        if adapter and adapter.is_text_only and request.has_images:
            raise RequestError(
                f"the adapter {adapter.name!r} takes no images, since it also changes the vision "
                "tower; merge it into its model to use it with them",
                "model",
            )
        params = self.defaults.fill(request.params, request.presets)
        self.renderer.check_token_ids(params.logit_bias, "logit_bias")
        self.renderer.check_token_ids(params.stop_token_ids, "stop_token_ids")
        stop_token_ids = frozenset(params.stop_token_ids)
        if not params.ignore_eos:
            stop_token_ids |= self.output_formats.end_ids
            if request.is_infill:
                stop_token_ids |= self.renderer.infill.end_ids

        bad_words = self._bad_words(params)

        group = SequenceGroup(request.num_choices, request.priority)
        num_repeated = 0
        choices: list[OutputProcessor] = []
        compiled: dict[str, LLGuidanceMatcher] = {}
        for index, prompt in enumerate(request.prompts):
            try:
                given = prompt
                encoded = None if has_images(prompt) else request.encoded
                if encoded and encoded.fingerprint == self.renderer.fingerprint:
                    given = TokenPrompt(encoded.token_ids[index])
                token_ids, placed = self.renderer.encode_with_images(
                    given, self.max_model_len, request.truncation
                )
                token_ids = request.truncate(token_ids, self.max_model_len)
                max_tokens = self._output_limit(prompt, len(token_ids), params)
                images = self._images(placed, request.cache_salt) if placed else None
            except RequestError as error:
                raise error.in_batch(index, len(request.prompts)) from None
            num_repeated += (params.n - 1) * len(token_ids)
            _check_repeats(request, num_repeated)
            echo = self._prompt_text(request, prompt, token_ids) if request.echo else ""
            shared = SharedPrompt(token_ids, request.cache_salt, adapter, images)
            logprobs: list[RowLogprobs] | None = None if params.prompt_logprobs is None else []
            view = PromptView(self.renderer.tokenizer, token_ids, echo)
            output_format = self.output_formats.choose(request, prompt, token_ids, compiled)
            # A grammar decides for itself whether a space comes first.
            starts_text = isinstance(prompt, ChatPrompt) and not prompt.continue_final_message
            starts_text &= not output_format.spec.is_structured
            for number in range(params.n):
                sequence = Sequence(
                    prompt=shared,
                    params=params,
                    max_tokens=max_tokens,
                    stop_token_ids=stop_token_ids,
                    sampling_seed=sampling_seed(params.seed, number),
                    prompt_logprobs=logprobs,
                    grammar=output_format.grammar.copy() if output_format.grammar else None,
                    bad_words=bad_words,
                    group=group,
                )
                choices.append(
                    OutputProcessor(
                        len(choices),
                        sequence,
                        self.renderer.tokenizer,
                        arrived_at,
                        view,
                        starts_text,
                        output_format,
                    )
                )
        for index, progress in request.progress.items():
            self._check_progress(progress, choices[index].sequence)
            choices[index].resume(progress)
        if self._random is not None and params.seed is None:
            for choice in choices:
                choice.sequence.sampling_seed = self._random.getrandbits(64)
        return choices

    def _images(self, placed: Collection[PlacedImage], cache_salt: str | None) -> PromptImages:
        """Their pixels are not kept, since a waiting request would hold far more than its size."""
        assert isinstance(self._model, Decoder)
        for each in placed:
            each.image.check(cache_salt)
        return PromptImages(placed, self._model, cache_salt)

    def _bad_words(self, params: SamplingParams) -> tuple[list[int], ...]:
        """A word has other tokens after a space than at the start of a line."""
        texts = {space + word.lstrip() for word in params.bad_words for space in ("", " ")}
        encoded = (self.renderer.tokenizer.encode(text, False) for text in texts)
        return tuple(each for each in encoded if each and max(each) < self.renderer.vocab_size)

    def _check_progress(self, progress: Progress, sequence: Sequence) -> None:
        if progress.adapter_digest != sequence.adapter_digest:  # another worker may still have it
            raise UnavailableError("the answer is not known to have begun with this LoRA adapter")
        if len(progress.token_ids) > sequence.max_tokens or progress.num_characters < 0:
            raise RequestError(
                f"a choice with room for {sequence.max_tokens} tokens cannot continue after "
                f"{len(progress.token_ids)} tokens and {progress.num_characters} characters",
                "progress",
            )
        self.renderer.check_token_ids(progress.token_ids, "progress")

    def _prompt_text(self, request: GenerationRequest, prompt: Prompt, token_ids: list[int]) -> str:
        if isinstance(prompt, TextPrompt) and request.truncation is None:
            return prompt.text
        return self.renderer.tokenizer.decode(token_ids)

    def _output_limit(self, prompt: Prompt, num_prompt_tokens: int, params: SamplingParams) -> int:
        param = "messages" if isinstance(prompt, ChatPrompt) else "prompt"
        if not num_prompt_tokens:
            raise RequestError("the prompt is empty", param)
        room = self.max_model_len - num_prompt_tokens
        needed = max(params.min_tokens, 1) if params.max_tokens is None else params.max_tokens
        if needed > room:
            raise RequestError(
                f"this model's maximum context length is {self.max_model_len} tokens, but the "
                f"request needs {num_prompt_tokens + needed}: {num_prompt_tokens} in the prompt "
                f"and {needed} for the output",
                param,
                "context_length_exceeded",
            )
        if params.max_tokens is not None:
            return params.max_tokens
        return min(room, max(self.defaults.max_tokens or room, needed))


def _check_repeats(request: GenerationRequest, num_tokens: int) -> None:
    """Choices share their prompt, but an answer that shows it holds a copy for each."""
    if (num_top := request.params.prompt_logprobs) is not None:
        count, limit, what = num_tokens * (num_top + 1), MAX_REPEATED_LOGPROBS, "prompt logprobs"
    elif request.echo or request.needs_token_ids:
        count, limit, what = num_tokens, MAX_REPEATED_TOKENS, "prompt tokens"
    else:
        return
    if count > limit:
        raise RequestError(
            f"with n={request.params.n}, the answer would repeat more than the limit of {limit} "
            f"{what}; lower n, or do without echo, prompt_logprobs and return_token_ids",
            "n",
        )
