"""/metrics and the OpenAPI description."""

import re

from support.tiny import random_tokens

# What vLLM's dashboards and the routers in front of it read.
NAMES = """
    num_requests_running num_requests_waiting kv_cache_usage_perc cache_config_info
    prompt_tokens_total generation_tokens_total num_preemptions_total request_success_total
    prefix_cache_queries_total prefix_cache_hits_total time_to_first_token_seconds_bucket
    inter_token_latency_seconds_bucket request_time_per_output_token_seconds_bucket
    e2e_request_latency_seconds_bucket request_queue_time_seconds_bucket
    request_prefill_time_seconds_bucket request_decode_time_seconds_bucket
    request_prompt_tokens_bucket request_generation_tokens_bucket iteration_tokens_total_bucket
"""


def test_metrics_have_vllms_names_and_labels(server):
    labels = {sample.name: sample.labels for sample in server.samples()}
    assert {f"vllm:{name}" for name in NAMES.split()} <= labels.keys()
    assert labels["vllm:num_requests_running"] == {"model_name": "tiny", "engine": "0"}
    assert {"block_size", "num_gpu_blocks"} <= labels["vllm:cache_config_info"].keys()


def test_counters_agree_with_usage(server):
    def read():
        return [
            server.metric("prompt_tokens_total"),
            server.metric("generation_tokens_total"),
            server.metric("prefix_cache_hits_total"),
            server.metric("time_to_first_token_seconds_count"),
            server.metric("request_success_total", finished_reason="length"),
        ]

    before = read()
    for _ in range(2):
        usage = server.complete(prompt=random_tokens(70, 31), max_tokens=9, ignore_eos=True)[
            "usage"
        ]
    growth = [after - earlier for after, earlier in zip(read(), before, strict=True)]
    assert growth == [140, 18, usage["prompt_tokens_details"]["cached_tokens"], 2, 2]


def test_openapi_describes_the_routes_and_their_parameters(server):
    reply = server.get("/openapi.json")
    paths, schemas = reply.json["paths"], reply.json["components"]["schemas"]
    assert {"/v1/chat/completions", "/v1/completions", "/v1/models", "/health"} <= paths.keys()
    assert {"messages", "top_k", "cache_salt"} <= schemas["ChatBody"]["properties"].keys()
    assert set(re.findall(r"#/components/schemas/(\w+)", reply.text)) <= schemas.keys()
    assert "422" not in paths["/v1/completions"]["post"]["responses"]
    assert server.get("/docs").status == 404  # FastAPI's page loads scripts from outside
