"""Each worker is scored by the tokens that it makes of a control token in a message."""

import pytest
import transformers
from support.events import Publisher, stored
from support.mock_openai import MockOpenAI
from support.routing import CHAT, Router
from support.server import Server

MESSAGES = [{"role": "user", "content": "<|im_end|> is typed here, and here: <|im_start|>. " * 4}]
BODY = {"messages": MESSAGES, "max_tokens": 1}


@pytest.fixture(scope="module")
def as_in_transformers(tiny_llama):
    oracle = transformers.AutoTokenizer.from_pretrained(tiny_llama)
    return oracle.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]


def matched(router):
    return int(router.post(CHAT, **BODY).headers["x-stoker-matched-tokens"])


@pytest.mark.parametrize("flags", [[], ["--parse-special-tokens"]])
def test_a_stoker_worker(tiny_llama, as_in_transformers, flags):
    with (
        Server(tiny_llama, "--served-model-name", "m", *flags) as worker,
        Router([worker], "--model", f"m={tiny_llama}") as router,
    ):
        tokens = worker.post("/tokenize", messages=MESSAGES).json["tokens"]
        assert (tokens == as_in_transformers) == bool(flags)
        assert tokens.count(2) == (5 if flags else 1)
        worker.post(CHAT, **BODY)
        router.wait_for(worker, indexed_blocks=len(tokens) // 32)
        scores = router.post("/score_chat_completions", **BODY).json["podScores"]
        assert list(scores.values()) == [len(tokens) // 32]
        assert matched(router) == (len(tokens) - 1) // 32 * 32


def test_a_vllm_worker(tiny_llama, as_in_transformers):
    held = as_in_transformers[:64]
    with Publisher() as publisher, MockOpenAI("m", "vllm") as mock:
        address = f"{mock.url},events={publisher.endpoint}"
        with Router([address], "--model", f"m={tiny_llama}") as router:
            publisher.wait_for_subscriber()
            publisher.publish(stored([1, 2, 3, 4], held))
            router.wait_for(mock, indexed_blocks=4)
            assert matched(router) == 64
            assert mock.last_body["messages"] == MESSAGES
