"""Times OpenVINO GenAI in process, in its own environment: one JSON workload a line, in and out."""

import json
import sys
import time

import numpy as np
import openvino
import openvino_genai


def measure(pipeline, num_prompts, input_len, output_len):
    config = openvino_genai.GenerationConfig(
        max_new_tokens=output_len,
        ignore_eos=True,
        do_sample=True,
        temperature=0.8,
        top_k=40,
        top_p=0.95,
    )
    prompts = np.random.default_rng().integers(1_000, 30_000, (num_prompts, 1, input_len))
    started_at = time.perf_counter()
    handles = [
        pipeline.add_request(i, openvino.Tensor(ids), config) for i, ids in enumerate(prompts)
    ]
    first_token_at = None
    while pipeline.has_non_finished_requests():
        pipeline.step()
        if first_token_at is None and handles[0].can_read():
            first_token_at = time.perf_counter()
    ended_at = time.perf_counter()
    generated = sum(len(output.generated_ids) for handle in handles for output in handle.read_all())
    assert generated == num_prompts * output_len
    return {"seconds": ended_at - started_at, "ttft": first_token_at - started_at}


def main():
    folder, threads = sys.argv[1:]
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.cache_size = 2  # GB
    properties = {"INFERENCE_NUM_THREADS": int(threads)}
    pipeline = openvino_genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)
    for line in sys.stdin:
        print(json.dumps(measure(pipeline, *json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
