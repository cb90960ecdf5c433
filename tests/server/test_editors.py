"""Code completion as editors ask for it, on a worker and through a router."""

import json

import pytest
import tokenizers
from support.mock_openai import MockOpenAI
from support.routing import Router
from support.scripted import SCRIPTED_STOKER
from support.server import Server, wait_until
from support.tiny import save_tiny_checkpoint

TOKENS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>", "<|file_sep|>"]
GAP = {"input_prefix": "def f():\n", "prompt": "    x =", "input_suffix": "\n    return x\n"}
FILES = [{"filename": "a.py", "text": "import json\n" * 20, "time": 1767000000000}]
# As llama.vscode sends them: for a suggestion, and ahead of time to fill the cache.
SHARED = {"id_slot": 0, "input_extra": FILES, "cache_prompt": True, "t_max_prompt_ms": 500}
SUGGEST = (
    GAP | SHARED | {"n_predict": 128, "n_cmpl": 3, "top_k": 40, "top_p": 0.99, "stream": False}
)
SUGGEST |= {"samplers": ["top_k", "top_p", "infill"], "n_indent": 4, "t_max_predict_ms": 60_000}
PREPARE = dict.fromkeys(GAP, "") | SHARED | {"n_predict": 0, "samplers": [], "t_max_predict_ms": 1}


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    """As in Qwen's tokenizer, its fill-in-the-middle tokens are not special."""
    folder = save_tiny_checkpoint(tmp_path_factory.mktemp("coder"), vocab_size=408)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def worker(coder):
    with Server(coder, "--served-model-name", "coder", program=SCRIPTED_STOKER) as running:
        yield running


@pytest.fixture(scope="module")
def router(worker):
    with Router([worker]) as running:
        running.wait_for(worker, kv_events="exact")
        yield running


@pytest.fixture(params=["worker", "router"])
def either(request):
    return request.getfixturevalue(request.param)


def served(server, path, say, **body):
    reply = server.post(path, **body, cache_salt=f"say:{say}")
    assert reply.status == 200, reply.text
    if not body.get("stream"):
        return reply.json
    return [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: ")]


def test_a_suffix_makes_an_infill_that_stops_at_its_end_tokens(either):
    body = {"prompt": "x =", "suffix": "\ny", "return_token_ids": True}
    (choice,) = served(either, "/v1/completions", " 1<|file_sep|>more", **body)["choices"]
    assert (choice["text"], choice["finish_reason"]) == (" 1", "stop")
    prompt = either.post("/detokenize", tokens=choice["prompt_token_ids"]).json["prompt"]
    assert prompt == "<|fim_prefix|>x =<|fim_suffix|>\ny<|fim_middle|>"


def test_llama_vscode_gets_its_suggestions_from_a_cache_that_it_filled(either):
    say = f" {either.port}\n    y = 2\n\tz" + "z" * 100
    prepared = served(either, "/infill", say, **PREPARE)
    assert (prepared["content"], prepared["tokens_predicted"]) == ("", 0)
    results = served(either, "/infill", say, **SUGGEST)
    assert [(each["index"], each["content"], each["stop_type"]) for each in results] == [
        (index, f" {either.port}\n    y = 2\n\t", "limit") for index in range(3)
    ]
    timings = results[0]["timings"]
    assert timings["cache_n"] >= prepared["tokens_evaluated"] // 32 * 32 - 32 > 0
    assert timings["cache_n"] + timings["prompt_n"] == results[0]["tokens_evaluated"]
    assert results[0]["generation_settings"] == {"n_ctx": 512}


def test_a_time_limit_ends_the_answer_at_a_line_and_frees_the_engine(worker):
    before = worker.metric("request_success_total", finished_reason="abort")
    result = served(worker, "/infill", "qqqqqqqq\n" * 50, **GAP, t_max_predict_ms=0.001)
    assert (set(result["content"].splitlines(True)), result["stop_type"]) == (
        {"qqqqqqqq\n"},
        "limit",
    )
    assert result["tokens_predicted"] < 450
    wait_until(lambda: worker.metric("request_success_total", finished_reason="abort") > before)


def test_llama_vim_gets_the_fields_that_it_names(worker):
    fields = ["content", "timings/predicted_n", "absent"]
    result = served(worker, "/infill", "q", **GAP, response_fields=fields)
    assert result == {"content": "q", "timings/predicted_n": 2}


@pytest.mark.parametrize(
    ("path", "body"), [("/infill", GAP), ("/completion", {"prompt": "x", "mirostat": 0})]
)
def test_a_stream_has_pieces_of_content_and_then_the_reason(either, path, body):
    *pieces, last = served(either, path, "one two; three", **body, stop=[";"], stream=True)
    assert "".join(piece["content"] for piece in pieces) == "one two"
    assert not any(piece["stop"] for piece in pieces)
    assert (last["stop"], last["stop_type"], last["stopping_word"]) == (True, "word", ";")


def test_a_router_scores_and_places_an_infill_exactly(router, worker):
    body = {"prompt": "import json\n" * 20, "suffix": "return 1\n" * 20, "cache_salt": "scored"}
    blocks = worker.complete(**body, max_tokens=1)["usage"]["prompt_tokens"] // 32
    wait_until(lambda: router.post("/score_completions", **body).json == {worker.url: blocks})
    _, matched, cached = router.place(**body)
    assert matched == cached > 100


def test_a_vllm_worker_is_sent_the_tokens_and_where_to_stop(coder):
    tokenizer = tokenizers.Tokenizer.from_file(str(coder / "tokenizer.json"))
    with MockOpenAI("coder", "vllm") as mock, Router([mock], f"--model=coder={coder}") as router:
        result = router.post("/infill", input_prefix="a", input_suffix="b", n_predict=3).json
    assert (result["content"], result["tokens_predicted"]) == ("abc", 3)
    assert mock.last_body["prompt"] == tokenizer.encode("{}a{}b{}".format(*TOKENS)).ids
    assert mock.last_body["stop_token_ids"] == [0, *map(tokenizer.token_to_id, TOKENS)]


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/infill", GAP | {"input_extra": [{"text": "a", "url": "b"}]}, "input_extra[0].url is"),
        ("/infill", GAP | {"input_extra": [{"filename": "a"}]}, "input_extra[0].text must"),
        ("/infill", GAP | {"input_extra": [{"text": ""}] * 1025}, "the limit is 1024"),
        ("/infill", GAP | {"input_extra": FILES * 9}, "maximum context length is 512"),
        ("/v1/completions", {"prompt": [5], "suffix": "a"}, "not token ids"),
        ("/v1/completions", {"prompt": ["a", "b"], "suffix": "a"}, "a single prompt"),
        ("/v1/completions", {"prompt": "a", "suffix": "a", "echo": True}, "echo cannot"),
    ],
)
def test_a_bad_infill_is_refused(either, path, body, words):
    reply = either.post(path, **body)
    assert (reply.status, words in reply.text) == (400, True), reply.text


def test_ollamas_suffix_fills_the_same_gap(either):
    gap = {"prompt": "x =", "suffix": "\n"}
    expected = either.complete(**gap, temperature=0, max_tokens=4)
    options = {"temperature": 0, "num_predict": 4}
    answer = either.post("/api/generate", **gap, options=options, stream=False).json
    assert answer["response"] == expected["choices"][0]["text"]
    assert answer["prompt_eval_count"] == expected["usage"]["prompt_tokens"]
