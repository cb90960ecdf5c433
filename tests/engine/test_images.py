"""Images in the engine: what is cached, who waits, and that no answer depends on either."""

from functools import cache

import pytest
from support.vision import random_picture, save_vision_checkpoint, user_message

from stoker.config.engine import EngineConfig
from stoker.engine.kv_cache.changes import as_events
from stoker.multimodal.image import ImageFile
from stoker.protocol.kv_events.events import BlocksStored
from stoker.protocol.request import ChatPrompt, GenerationRequest, TextPrompt
from stoker.protocol.sampling_params import SamplingParams
from stoker.runtime.loader import load_llm_engine

CAT, DOG = random_picture(70, 45), random_picture(70, 45, 1)
TILES = 7  # of either, for Idefics3


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    saved = cache(lambda name: save_vision_checkpoint(tmp_path_factory.mktemp(name), name))

    def load(name="idefics3", **options):
        options = {"backend": "native", "kv_cache_tokens": 2048} | options
        return load_llm_engine(EngineConfig(model=str(saved(name)), **options))

    return load


def request(*content, cache_salt=None, **params):
    params = {"max_tokens": 6, "seed": 1, "logprobs": 0, "ignore_eos": True} | params
    chat = ChatPrompt([user_message(*content)])
    return GenerationRequest([chat], SamplingParams(**params), cache_salt=cache_salt)


def answers(engine, *requests):
    """By request and choice, each token with its logprobs."""
    found = {}
    for number, delta in engine.run(requests):
        found.setdefault((number, delta.index), []).extend(delta.logprobs)
    return found


def work_for(engine, *requests):
    """The tiles and the tokens that are computed."""
    before = (
        engine.engine.stats().num_encoded_tiles,
        engine.engine.stats().scheduler.computed_tokens,
    )
    answers(engine, *requests)
    stats = engine.engine.stats()
    return stats.num_encoded_tiles - before[0], stats.scheduler.computed_tokens - before[1]


def test_a_second_question_pays_for_neither_tower_nor_prefill(load):
    engine = load()
    tiles, tokens = work_for(engine, request(CAT, "What?", max_tokens=1))
    assert tiles == TILES and tokens > 140
    tiles, tokens = work_for(engine, request(CAT, "Why?", max_tokens=1))
    assert tiles == 0 and tokens < 40
    tiles, tokens = work_for(engine, request("After other words:", CAT, max_tokens=1))
    assert tiles == 0 and tokens > 140


@pytest.mark.parametrize("other", [request(DOG, "What?"), request(CAT, "What?", cache_salt="b")])
def test_another_picture_or_salt_shares_nothing(load, other):
    engine = load()
    assert work_for(engine, request(CAT, "What?")) == work_for(engine, other)
    assert answers(engine, other) == answers(load(), other)


def test_choices_and_simultaneous_requests_share_one_pass_of_the_tower(load):
    assert work_for(load(), request(CAT, n=3), request("Also:", CAT))[0] == TILES


def test_without_prefix_caching_nothing_is_kept(load):
    engine = load(enable_prefix_caching=False)
    assert [work_for(engine, request(CAT))[0] for _ in range(2)] == [TILES, TILES]


@pytest.mark.parametrize("name", ["idefics3", "gemma3", "gemma4-large", "qwen3.5", "mistral3"])
def test_crowding_preemption_and_drafts_change_no_bit(load, name):
    requests = [
        request("word " * (7 * n), (CAT, DOG)[n % 2], "again", max_tokens=70, n=1 + (n == 2))
        for n in range(4)
    ]
    requests += request(CAT, DOG), request("Only text. " * 9, max_tokens=90, temperature=0)
    alone = load(name, enable_prefix_caching=False, speculation=False)
    expected = {
        (number, index): tokens
        for number, each in enumerate(requests)
        for (_, index), tokens in answers(alone, each).items()
    }
    crowded = load(name, kv_cache_tokens=384, max_num_batched_tokens=24, max_num_seqs=6)
    assert answers(crowded, *requests) == expected
    assert crowded.engine.stats().scheduler.preemptions > 0


def start(engine, each):
    engine.add_request(choices := engine.input_processor.prepare(each))
    return choices[0]


@pytest.mark.parametrize("backend", ["native", "openvino", "torch"])
def test_a_stream_has_a_token_in_every_step_while_the_tower_works(load, backend):
    engine = load(backend=backend, speculation=False, max_num_batched_tokens=8, max_num_seqs=2)
    stream = start(engine, request("Hi", max_tokens=480)).sequence
    while not stream.num_generated:
        engine.step()
    start(engine, request(CAT))
    tiles = []
    while not tiles or tiles[-1] < TILES:
        assert stream in [choice.sequence for choice, _ in engine.step()]
        if (job := engine.engine._encoder._job) is not None:
            job.pixels.result()  # or the stream could end before they come
        tiles.append(engine.engine.stats().num_encoded_tiles)
    assert tiles.count(3) > 1  # even one tile is spread over steps


def test_a_longer_text_prompt_has_half_of_each_step_while_the_tower_works(load):
    sizes = {"max_num_batched_tokens": 8, "max_num_seqs": 2}
    engine = load("qwen3-vl", mm_processor_kwargs={"max_pixels": 12_000}, **sizes)
    start(engine, request(random_picture(200, 150)))
    while not engine.engine._encoder._job:
        engine.step()
    engine.engine._encoder._job.pixels.result()
    text = start(engine, request("word " * 120, max_tokens=1)).sequence
    for _ in range(4):
        engine.step()
    assert not engine.engine.stats().num_encoded_tiles and text.num_computed == 4 * 4


@pytest.mark.parametrize("name", ["qwen3-vl", "qwen3.5", "gemma3"])
def test_a_second_question_about_an_image_too_large_to_keep(load, name):
    engine = load(name, mm_processor_kwargs={"max_pixels": 12_000} if "qwen" in name else None)
    engine.engine._encoder._wholes._max_bytes = 0
    picture, words = random_picture(200, 150), "and more words " * 6
    answers(engine, request(picture, "What?", words))
    tiles, tokens = work_for(engine, second := request(picture, "Why?", max_tokens=1))
    assert tiles == 0 and tokens < 32 + 20
    fresh = load(name, mm_processor_kwargs={"max_pixels": 12_000} if "qwen" in name else None)
    assert answers(engine, second) == answers(fresh, second)


def test_an_image_that_is_given_up_halfway_spoils_no_other(load):
    engine = load(max_num_batched_tokens=4, max_num_seqs=2)
    first = start(engine, request(CAT))
    while engine.engine.stats().num_encoded_tiles < 2:
        engine.step()
    engine.step()
    engine.abort([first])
    assert answers(engine, request(DOG), request(CAT)) == answers(
        load(), request(DOG), request(CAT)
    )


def test_an_image_that_fails_in_the_engine_harms_only_its_request(load, monkeypatch):
    engine, decode = load(), ImageFile.decode
    doomed, fine = start(engine, request(CAT)), start(engine, request(DOG))
    failing = doomed.sequence.images.tiles(0)[0].image

    def decode_one(image):
        if image is failing:
            raise RuntimeError("can't allocate memory")
        return decode(image)

    monkeypatch.setattr(ImageFile, "decode", decode_one)
    ends = {}
    while engine.engine.is_busy:
        ends.update(engine.step())
    assert "a smaller image" in str(ends[doomed]) and ends[fine].finish_reason == "length"


def test_a_prompt_may_end_inside_an_image(load):
    prompt = TextPrompt("Look <|image_pad|>", images=[ImageFile.from_picture(CAT)])
    each = GenerationRequest([prompt], SamplingParams(max_tokens=3, seed=1, logprobs=0))
    one_by_one = load("qwen3-vl", max_num_batched_tokens=1, max_num_seqs=1)
    assert answers(one_by_one, each) == answers(load("qwen3-vl"), each)


def test_the_disk_cache_keeps_images_apart_across_a_restart(load, tmp_path):
    first = load(kv_disk_cache=str(tmp_path))
    expected = answers(first, request(CAT, "What?"))
    first.engine.connector.flush()
    del first
    engine = load(kv_disk_cache=str(tmp_path))
    assert work_for(engine, request(DOG, "What?"))[0] == TILES
    assert work_for(engine, request(CAT, "What?"))[0] <= 1
    assert answers(engine, request(CAT, "What?")) == expected


def test_events_carry_the_key_of_each_image_in_the_block_where_it_begins(load):
    engine = load()
    engine.engine.take_cache_changes()
    each = request("word " * 12, CAT, DOG)
    answers(engine, each)
    (event,) = as_events(engine.engine.take_cache_changes(), 32)
    encoded = engine.input_processor.renderer.encode_with_images(each.prompts[0])
    assert isinstance(event, BlocksStored) and len(event.tokens) == 128 * len(event.block_hashes)
    found = {index: extra for index, extra in enumerate(event.extras) if extra}
    assert found == {position // 32: key for position, key in encoded.image_keys}
