// Turns /metrics into one reading for each model of a worker, or each worker of a router.
// A reading lacks the fields that do not apply to it.

const MICROSECONDS = 1e-6;

// Metric: [the field that it adds to, a factor].
const FIELDS = new Map(Object.entries({
  "vllm:generation_tokens_total": ["tokens"],
  "vllm:request_success_total": ["requests"],
  "vllm:time_to_first_token_seconds_bucket": ["firstTokens"],
  "vllm:e2e_request_latency_seconds_sum": ["seconds"],
  "vllm:e2e_request_latency_seconds_count": ["timed"],
  "vllm:num_requests_running": ["running"],
  "vllm:num_requests_waiting": ["waiting"],
  "vllm:kv_cache_usage_perc": ["usage"],
  "vllm:prefix_cache_queries_total": ["lookups"],
  "vllm:prefix_cache_hits_total": ["hits"],
  nv_inference_request_success: ["timed"],
  nv_inference_request_failure: ["failed"],
  nv_inference_request_duration_us: ["seconds", MICROSECONDS],
  nv_inference_pending_request_count: ["waiting"],
  stoker_router_generation_tokens_total: ["tokens"],
  stoker_router_requests_total: ["requests"],
  stoker_router_time_to_first_token_seconds_bucket: ["firstTokens"],
  stoker_router_requests_in_flight: ["running"],
  stoker_router_requests_waiting: ["waiting"],
  stoker_router_kv_cache_usage: ["usage"],
  stoker_router_prompt_tokens_total: ["lookups"],
  stoker_router_cached_tokens_total: ["hits"],
}));

function parseLabels(text) {
  const unescape = (value) => value.replace(/\\(.)/gs, (_, next) => (next === "n" ? "\n" : next));
  const pairs = [...text.matchAll(/(\w+)="((?:[^"\\]|\\.)*)"/gs)];
  return Object.fromEntries(pairs.map(([, name, value]) => [name, unescape(value)]));
}

function parseMetrics(page) {
  const server = { isRouter: false, startedAt: null, readings: new Map() };
  for (const line of page.split("\n")) {
    const [, metric, labelText = "", number] = /^([\w:]+)(?:\{(.*)\})? (\S+)$/s.exec(line) ?? [];
    if (metric === "stoker_index_entries") server.isRouter = true;
    if (metric === "process_start_time_seconds") server.startedAt = number;
    if (!FIELDS.has(metric)) continue;

    const [field, factor = 1] = FIELDS.get(metric);
    const labels = parseLabels(labelText);
    const name = labels.worker ?? labels.model_name ?? labels.model;
    if (!server.readings.has(name)) server.readings.set(name, {});
    const reading = server.readings.get(name);
    if (labels.le === undefined) {
      reading[field] = (reading[field] ?? 0) + Number(number) * factor;
    } else {
      const bound = labels.le === "+Inf" ? Infinity : Number(labels.le);
      (reading[field] ??= new Map()).set(bound, Number(number));
    }
  }
  for (const reading of server.readings.values()) {
    if ("failed" in reading) reading.requests = reading.timed + reading.failed;
  }
  return server;
}
