"""Sampling parameters, logprobs and grammars in the hosts."""

import json
import re

import pytest
from support.hosts import CHUNK_TOKENS, KINDS, SharedHosts
from support.routing import CHAT, COMPLETIONS, fresh_tokens
from support.server import Server

pytestmark = pytest.mark.outside

TEXT = {"model": "tiny", "prompt": "Pack my box with jugs.", "max_tokens": 40, "temperature": 0}
SEEDED = {"temperature": 0.9, "seed": 7}


@pytest.fixture(scope="module")
def hosts(request):
    return SharedHosts.of(request).running()


@pytest.fixture(scope="module")
def stoker(request):
    flags = "--served-model-name", "tiny", "--backend", "native"
    with Server(SharedHosts.of(request).checkpoint, *flags) as server:
        yield server


def choice_of(server, **fields):
    return server.complete(**TEXT | fields)["choices"][0]


def ids_of(server, **fields):
    return choice_of(server, **fields, return_token_ids=True)["token_ids"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "fields",
    [
        SEEDED,
        SEEDED | {"top_k": 5},
        SEEDED | {"top_p": 0.5},
        SEEDED | {"min_p": 0.3},
        {"presence_penalty": 1.5},
        {"frequency_penalty": 0.7},
        {"logit_bias": {"70": 4}},
    ],
    ids="-".join,
)
def test_a_parameter_means_what_it_does_in_stoker(hosts, stoker, kind, fields):
    expected = choice_of(stoker, **fields)["text"]
    assert expected != choice_of(stoker)["text"]
    assert choice_of(hosts[kind], **fields)["text"] == expected


@pytest.mark.parametrize("kind", KINDS)
def test_unseeded_answers_differ(hosts, kind):
    assert len({choice_of(hosts[kind], temperature=1)["text"] for _ in range(3)}) == 3


@pytest.mark.parametrize("kind", KINDS)
def test_repetition_penalty(hosts, kind):
    plain, penalised = (ids_of(hosts[kind], repetition_penalty=amount) for amount in (1, 2))
    assert len(set(penalised)) > len(set(plain))


@pytest.mark.parametrize("kind", KINDS)
def test_min_tokens_holds_a_stop_token_back(hosts, kind):
    fields = {"stop_token_ids": [70], "logit_bias": {"70": 100}}
    for least in 0, 5:
        reply = hosts[kind].complete(**TEXT | fields, min_tokens=least)
        assert reply["usage"]["completion_tokens"] == least + 1


@pytest.mark.parametrize("kind", KINDS)
def test_prompt_logprobs_over_several_chunks(hosts, stoker, kind):
    fields = {"prompt": fresh_tokens(2 * CHUNK_TOKENS + 5), "max_tokens": 2, "logprobs": 1}
    choice_of(hosts[kind], **fields)  # a cached prompt must be scored all the same
    found, expected = (
        choice_of(server, **fields, echo=True)["logprobs"]["token_logprobs"]
        for server in (hosts[kind], stoker)
    )
    assert found[1:] == pytest.approx(expected[1:], abs=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_grammars(hosts, kind):
    pattern = r"[0-9]{3}-(yes|no)"
    fields = {"regex": pattern} if kind == "sglang" else {"structured_outputs": {"regex": pattern}}
    assert re.fullmatch(pattern, choice_of(hosts[kind], **fields | SEEDED)["text"])

    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
    schema["additionalProperties"] = False
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    body = {"messages": [{"role": "user", "content": "Hi"}], "response_format": wanted}
    # Whitespace is allowed without end, so it is made unlikely.
    spaces = hosts[kind].post("/tokenize", model="tiny", prompt='{}":a12').json["tokens"]
    bias = dict.fromkeys(map(str, spaces), 100)
    reply = hosts[kind].post(CHAT, model="tiny", max_tokens=60, logit_bias=bias, **body | SEEDED)
    assert json.loads(reply.json["choices"][0]["message"]["content"])["a"] in (1, 2)


def test_vllm_allowed_tokens_and_bad_words(hosts):
    vllm = hosts["vllm"]
    a, b, c = (vllm.post("/tokenize", prompt=letter).json["tokens"][0] for letter in "qzj")
    assert set(ids_of(vllm, **SEEDED, allowed_token_ids=[a, b])) == {a, b}

    def talk(**fields):
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 100, "seed": 1}
        reply = vllm.post(CHAT, **body, temperature=2, allowed_token_ids=[a, b, c], **fields)
        return reply.json["choices"][0]["message"]["content"]

    assert "qz" in talk()
    assert "j" in talk()
    censored = talk(bad_words=["qz", "j"])
    assert "qz" not in censored
    assert set(censored) == {"q", "z"}


def test_vllm_ends_reasoning_at_its_budget(hosts):
    # The template's last <|im_start|> opens the reasoning, and its header counts toward the budget.
    header = len(hosts["vllm"].post("/tokenize", prompt="assistant\n").json["tokens"])
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 40, "temperature": 0}
    reply = hosts["vllm"].post(
        CHAT, **body, thinking_token_budget=header + 4, return_token_ids=True
    )
    closing = hosts["vllm"].post("/tokenize", prompt="So<|im_end|>").json["tokens"]
    assert reply.json["choices"][0]["token_ids"][4:] == closing


def test_sglang_scores_listed_tokens(hosts, stoker):
    prompt = fresh_tokens(CHUNK_TOKENS + 9)
    echoed = choice_of(stoker, prompt=prompt, echo=True, logprobs=0, max_tokens=1)["logprobs"]
    fields = {"return_logprob": True, "logprob_start_len": 3, "token_ids_logprob": prompt[-1:]}
    reply = hosts["sglang"].post(
        "/generate", input_ids=prompt, sampling_params={"max_new_tokens": 0}, **fields
    )
    ((logprob, *_),) = reply.json["meta_info"]["input_token_ids_logprobs"][-1]
    assert logprob == pytest.approx(echoed["token_logprobs"][len(prompt) - 1], abs=1e-4)


def test_what_cannot_be_honoured_is_refused_by_name(hosts):
    reply = hosts["vllm"].post(COMPLETIONS, **TEXT, repetition_penalty=500)
    assert (reply.status, reply.json["error"]["param"]) == (400, "repetition_penalty")
    for name, fields in {
        "return_sampling_mask": {"return_sampling_mask": True},
        "beam_width": {"sampling_params": {"beam_width": 2}},
    }.items():
        reply = hosts["sglang"].post("/generate", text="Hi", **fields)
        assert (reply.status, f"does not support {name}" in reply.text) == (400, True), reply.text


@pytest.mark.parametrize("kind", KINDS)
def test_images_are_refused(hosts, kind):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    reply = hosts[kind].post(CHAT, model="tiny", messages=[{"role": "user", "content": [image]}])
    assert reply.status == 400, reply.text
    assert re.search("image|multimodal", reply.text)
