"""Python models that call others, keep sequences or make metrics. Most run on Triton too."""

import json

import numpy as np

from support.repositories import DECOUPLED, tensor, write_python, x_to_y
from support.tensors import infer, streamed

# Its input is a plan: a list of calls, each with the keywords of InferenceRequest. A call's `x` is
# integers for `count`, and else the callee's own plan. It returns what each call has given.
CALLER = """
FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL

def initialize(self, args):
    from concurrent.futures import ThreadPoolExecutor
    self.folder = pathlib.Path(args["model_repository"])
    self.background = ThreadPoolExecutor(1)  # whose thread starts in an `execute`

def record(self, request, steps, path):
    text = json.dumps([self.act(request, step) for step in steps])
    pathlib.Path(path + ".partial").write_text(text)
    os.rename(path + ".partial", path)

def call_of(self, step):
    x = step.pop("x", [])
    is_count = step["model_name"] == "count"
    array = np.int32(x) if is_count else np.array([json.dumps(x).encode()], object)
    step["model_name"] = step["model_name"].encode()  # as a string tensor would give it
    return pb.InferenceRequest(inputs=[pb.Tensor("x", array)], requested_output_names=["y"], **step)

def described(self, response):
    if response.has_error():
        return response.error().message()
    if (y := pb.get_output_tensor_by_name(response, "y")) is None:
        return None
    (value,) = y.as_numpy().tolist()
    return json.loads(value) if isinstance(value, bytes) else value

def gather(self, result, limit):
    if isinstance(result, pb.InferenceResponse):
        return self.described(result)
    values = []
    for response in result:
        values.append(self.described(response))
        if len(values) == limit:
            result.cancel()
    return values

def act(self, request, step):
    if "show" in step:
        shown = request.request_id(), request.correlation_id(), request.flags()
        return [*shown, json.loads(request.parameters())]
    if "ready" in step:
        return pb.is_model_ready(step["ready"])
    if "meet" in step:
        (self.folder.parent / step["meet"][0]).touch()
        while not (self.folder.parent / step["meet"][1]).exists():
            time.sleep(0.005)
        return None
    if "record" in step:
        return self.record(request, *step["record"])
    if "background" in step:
        self.background.submit(self.record, request, *step["background"])
        return None
    if "join" in step:
        return self.background.submit(self.act, request, step["join"]).result()
    if "linger" in step:
        (self.folder / "lingering").touch()
        while not request.is_cancelled():
            time.sleep(0.005)
        return (self.folder / "lingering").unlink()
    decoupled, limit = step.pop("decoupled", False), step.pop("limit", None)
    return self.gather(self.call_of(step).exec(decoupled=decoupled), limit)

def answer(self, results):
    return reply(y=np.array([json.dumps(results).encode()], object))
"""
PLAIN = """
def execute(self, requests):
    return [self.answer([self.act(r, step) for step in json.loads(get(r)[0])]) for r in requests]
"""
THREADED = """
def execute(self, requests):
    threading.Thread(target=self.run, args=requests).start()

def run(self, request):
    results = [self.act(request, step) for step in json.loads(get(request)[0])]
    request.get_response_sender().send(self.answer(results), self.FINAL)
"""
# All calls of a plan at once.
ASYNC = """
async def execute(self, requests):
    import asyncio
    (request,) = requests
    plan = json.loads(get(request)[0])
    kinds = [step.pop("decoupled", False) for step in plan]
    calls = [self.call_of(step).async_exec(decoupled=kind) for step, kind in zip(plan, kinds)]
    results = [self.gather(result, None) for result in await asyncio.gather(*calls)]
    request.get_response_sender().send(self.answer(results), self.FINAL)
"""
# One consumer makes every request's call, and a request without one stays open. The consumer is a
# task that the first `execute` starts, or that `execute` itself, as its request's id says.
CONSUMING = """
async def execute(self, requests):
    import asyncio
    if is_first := not hasattr(self, "queue"):
        self.queue = asyncio.Queue()
    self.queue.put_nowait(requests[0])
    if is_first and requests[0].request_id() == "task":
        self.task = asyncio.create_task(self.consume())
    elif is_first:
        await self.consume()

async def consume(self):
    while request := await self.queue.get():
        (self.folder / "taken").touch()
        for step in json.loads(get(request)[0]):
            result = self.described(await self.call_of(step).async_exec())
            request.get_response_sender().send(self.answer([result]), self.FINAL)
"""
# Its calls block the event loop.
BLOCKING = """
async def execute(self, requests):
    results = [self.act(requests[0], step) for step in json.loads(get(requests[0])[0])]
    requests[0].get_response_sender().send(self.answer(results), self.FINAL)
"""
# Sums x over a sequence, in the row of the batch that the sequence has. 4 ends the process, and 5
# waits for a file. It returns the sum, the row, its pid, and the controls for start, end and id.
TALLY = """
def initialize(self, args):
    self.sums, self.marker = {}, pathlib.Path(args["model_repository"], "held")
    self.by_id = "oldest" in json.loads(args["model_config"])["sequence_batching"]

def execute(self, requests):
    return [self.add(row, request) for row, request in enumerate(requests)]

def add(self, row, request):
    x, ready, start, end, id_ = (get(request, n).item() for n in "x ready start end id".split())
    key = id_ if self.by_id else row
    if ready and x == 4:
        os._exit(7)
    if ready and x == 5:
        self.marker.touch()
        while self.marker.exists():
            time.sleep(0.005)
    if ready:
        self.sums[key] = x + (0 if start == 9 else self.sums[key])
    return reply(y=np.array([[self.sums.get(key, 0), row, os.getpid(), start, end, id_]], np.int64))
"""
CONTROLS = """control_input [
  { name: "start" control { kind: CONTROL_SEQUENCE_START int32_false_true: [-1, 9] } },
  { name: "end" control { kind: CONTROL_SEQUENCE_END fp32_false_true: [0, 1] } },
  { name: "ready" control { kind: CONTROL_SEQUENCE_READY bool_false_true: [false, true] } },
  { name: "id" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT32 } }
]"""


def write_callers(repository):
    text = x_to_y("BYTES", [1])
    write_python(repository, "plain", text, CALLER + PLAIN)
    write_python(repository, "pair", text, CALLER + PLAIN, instances=2)
    write_python(repository, "threaded", text + DECOUPLED, CALLER + THREADED)
    write_python(repository, "async", text + DECOUPLED, CALLER + ASYNC)


def write_tally(repository, name, settings, instances=1, idle_seconds=600):
    config = "max_batch_size: 2\n" + tensor("input", "x", "INT64", [1])
    config += tensor("output", "y", "INT64", [6])
    idle = f"max_sequence_idle_microseconds: {round(idle_seconds * 1e6)}"
    config += f"sequence_batching {{ {idle} {settings} {CONTROLS} }}"
    write_python(repository, name, config, TALLY, instances=instances)


def plan_input(*steps):
    return {"x": np.array([json.dumps(steps).encode()], object)}


def call(model, *x, **options):
    return {"model_name": model, "x": x, **options}


def run_plan(server, model, *steps):
    if model not in ("plain", "pair", "other"):
        ((text,),) = streamed(server, model, plan_input(*steps))
    else:
        (text,) = infer(server, model, plan_input(*steps))["y"]
    return json.loads(text)


def tally(server, model, sequence_id, x, start=False, end=False, protocol="http"):
    options = {"sequence_id": sequence_id, "sequence_start": start, "sequence_end": end}
    return infer(server, model, {"x": np.array([[x]])}, protocol, **options)["y"][0].tolist()
