"""Images through each API with the vendors' clients, at a worker and through a router."""

import base64
import itertools
from contextlib import ExitStack

import anthropic
import openai
import pytest
from support.gateway import Exchange, PickingRouter, endpoint_of
from support.image_files import ImageHost, calling, data_url, linked, noise, said, saved
from support.routing import BLOCK_SIZE, CHAT, Router, Stream, Worker, answer_of
from support.server import wait_until
from support.vision import save_vision_checkpoint

from stoker import LLM, SamplingParams
from stoker.protocol.errors import RequestError

A, B = noise(1), noise(2)
ASKED = {"model": "tiny", "temperature": 0}
LENGTH = 16  # the least that Responses takes
DOMAINS = "--allowed-media-domains", "127.0.0.1"

_seeds = itertools.count(100)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_vision_checkpoint(tmp_path_factory.mktemp("vision"), "mistral3")


@pytest.fixture(scope="module")
def workers(folder):
    """Only the first fetches URLs."""
    with Worker(folder, *DOMAINS, wait=False) as first, Worker(folder) as second:
        first.wait_for_log("Serving ")
        yield first, second


@pytest.fixture(scope="module")
def shared_router(workers):
    with PickingRouter(workers, *DOMAINS, "--log-level", "debug") as running:
        yield running


@pytest.fixture(params=["worker", "router"])
def server(request, workers):
    return workers[0] if request.param == "worker" else request.getfixturevalue("router")


@pytest.fixture
def host():
    with ImageHost({"/a": saved(A), "/b": saved(B)}) as running:
        yield running


def chat(server, *messages):
    answer = server.client.chat.completions.create(**ASKED, messages=messages, max_tokens=LENGTH)
    return answer.choices[0].message.content, answer.usage.prompt_tokens


def test_every_api_shows_the_model_the_same_images(server, workers, host):
    def conversation(first, second):
        result = said("tool", "Here:", second, tool_call_id="c1")
        return said("user", first, "What?"), calling("c1"), result

    expected = chat(workers[1], *conversation(A, B))
    assert chat(workers[1], *conversation(B, A)) != expected
    bare = {"type": "image_url", "image_url": f"{host.url}/a", "uuid": "same"}
    detailed = {"type": "image_url", "image_url": {"url": data_url(B), "detail": "low"}}
    assert chat(server, *conversation(bare, detailed | {"uuid": "same"})) == expected

    def image(url):
        return {"type": "input_image", "image_url": url, "detail": "auto"}

    question = [image(data_url(A)), {"type": "input_text", "text": "What?"}]
    output = [{"type": "input_text", "text": "Here:"}, image(f"{host.url}/b")]
    items = [
        {"role": "user", "content": question},
        {"type": "function_call", "call_id": "c1", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c1", "output": output},
    ]
    create = server.client.responses.create
    response = create(**ASKED, input=items, max_output_tokens=LENGTH)
    assert (response.output_text, response.usage.input_tokens) == expected
    later = create(**ASKED, input="So?", previous_response_id=response.id, max_output_tokens=LENGTH)
    rest = said("assistant", response.output_text), said("user", "So?")
    assert (later.output_text, later.usage.input_tokens) == chat(server, *conversation(A, B), *rest)

    claude = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0).messages
    inline = {
        "type": "base64",
        "media_type": "image/gif",
        "data": base64.b64encode(saved(B)).decode(),
    }
    shown = [{"type": "text", "text": "Here:"}, {"type": "image", "source": inline}]
    turns = [
        said("user", {"type": "image", "source": {"type": "url", "url": f"{host.url}/a"}}, "What?"),
        said("assistant", {"type": "tool_use", "id": "c1", "name": "look", "input": {}}),
        said("user", {"type": "tool_result", "tool_use_id": "c1", "content": shown}),
    ]
    message = claude.create(model="tiny", messages=turns, max_tokens=LENGTH, extra_body=ASKED)
    counted = claude.count_tokens(model="tiny", messages=turns).input_tokens
    assert (message.content[0].text, counted) == expected
    assert server.post("/tokenize", messages=conversation(bare, B)).json["count"] == counted
    assert data_url(A)[40:80] not in server.log


def test_a_bad_image_gets_400(server):
    for image, words in [
        (saved(noise(3))[:-900], "image 2 cannot be decoded"),
        (b"<html>", "image 2 is not a PNG"),
        (linked("http://localhost:1/a"), "not in --allowed-media-domains"),
        ({"type": "image_url", "image_url": None, "uuid": "same"}, "by a uuid alone"),
    ]:
        with pytest.raises(openai.BadRequestError, match=words):
            chat(server, said("user", A, image))


def test_no_url_is_fetched_unless_the_operator_allows_it(workers, host):
    with pytest.raises(openai.BadRequestError, match="only with --allowed-media-domains"):
        chat(workers[1], said("user", linked(f"{host.url}/a")))
    assert not host.requests


def test_a_question_goes_to_the_worker_that_holds_its_image(router, workers):
    def asking(picture, text):
        return {"model": "tiny", "messages": [said("user", picture, text)], "max_tokens": 1}

    def score(picture):
        return router.post("/score_chat_completions", **asking(picture, "a")).json["podScores"]

    pictures = [noise(next(_seeds), 64, 64) for _ in workers]  # whose token ids are the same
    for worker, picture in zip(workers, pictures, strict=True):
        worker.post(CHAT, **asking(picture, "First?"))
        wait_until(lambda: score(picture) == {worker.url: 2})  # noqa: B023
        router.wait_for(worker, other_sequences=0)
    for worker, picture in zip(workers, pictures, strict=True):
        body = asking(picture, "Second?")
        with Exchange(router) as exchange:
            assert exchange.request(CHAT, body).endpoints[0] == endpoint_of(worker)
        router.wait_until_idle()
        assert router.place(CHAT, **body) == (worker.url, 2 * BLOCK_SIZE, 2 * BLOCK_SIZE)
    assert router.place(CHAT, **asking(noise(next(_seeds), 64, 64), "First?"))[1:] == (0, 0)


@pytest.mark.slow
def test_an_answer_goes_on_elsewhere_with_the_image_that_was_fetched(folder, workers, host):
    survivor = workers[1]
    body = {"max_tokens": 12, "ignore_eos": True, "return_token_ids": True, "seed": 5}
    expected = answer_of(survivor, body | {"messages": [said("user", A, "What?")]})
    body |= {"messages": [said("user", linked(f"{host.url}/a"), "What?")], "cache_salt": "stall-4"}
    with ExitStack() as stack:
        blind = stack.enter_context(Worker(folder, "--language-model-only", wait=False))
        victim = stack.enter_context(Worker(folder, "--no-speculation"))
        router = stack.enter_context(Router([blind, victim, survivor], *DOMAINS))
        stack.enter_context(victim.switched("stall"))
        with survivor.switched("unwell"):
            router.wait_for(survivor, healthy=False)
            router.wait_for(blind, healthy=True)
            stream = Stream(router, body)
            assert stream.worker == victim.url
            stream.read(lambda: stream.chunks and len(stream.answer["choices"][0]["token_ids"]) > 3)
        router.wait_for(survivor, healthy=True)
        host.pages["/a"] = saved(B)
        victim.process.kill()
        assert stream.read().error is None
        assert stream.answer == expected
    assert len(host.requests) == 1


def test_the_python_api_takes_vllms_forms(folder, workers, host):
    llm = LLM(folder, threads=1, backend="native", allowed_media_domains=["127.0.0.1"])
    settings = SamplingParams(temperature=0, max_tokens=LENGTH)
    given = said("user", {"type": "image_pil", "image_pil": A}, linked(f"{host.url}/b"), "What?")
    (answer,) = llm.chat([given], settings, use_tqdm=False)
    expected = chat(workers[0], said("user", A, B, "What?"))
    assert (answer.outputs[0].text, len(answer.prompt_token_ids)) == expected

    text = "<|im_start|>user\n[IMG][IMG]What?<|im_end|>\n<|im_start|>assistant\n"
    prompt = {"prompt": text, "multi_modal_data": {"image": [A, saved(B)]}}
    (plain,) = llm.generate(prompt, settings, use_tqdm=False)
    assert (plain.prompt_token_ids, plain.outputs) == (answer.prompt_token_ids, answer.outputs)
    for data, words in [({"video": A}, "only 'image'"), ({"image": "a.png"}, "PIL image")]:
        with pytest.raises(RequestError, match=words):
            llm.generate(prompt | {"multi_modal_data": data})


def test_ollamas_images_come_before_the_text(server):
    images = [base64.b64encode(saved(each)).decode() for each in (A, B)]
    expected = chat(server, said("user", A, B, "What?"))
    body = {"model": "tiny", "stream": False, "options": {"temperature": 0, "num_predict": LENGTH}}
    message = {"role": "user", "content": "What?", "images": images}
    answer = server.post("/api/chat", **body, messages=[message]).json
    assert (answer["message"]["content"], answer["prompt_eval_count"]) == expected
    answer = server.post("/api/generate", **body, prompt="What?", images=images).json
    assert (answer["response"], answer["prompt_eval_count"]) == expected
    assert "context" not in answer
    reply = server.post("/api/generate", **body, prompt="What?", images=["/a/path.png"])
    assert (reply.status, reply.json) == (400, {"error": "image 1 is not valid base64"})
