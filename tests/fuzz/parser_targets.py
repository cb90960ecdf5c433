"""Atheris's targets: `python parser_targets.py NAME CORPUS [libFuzzer's flags]`.

Each may refuse its input with a StokerError. Any other exception is a finding.
"""

import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris
import msgspec
import numpy as np
import safetensors.numpy
from google.protobuf.message import DecodeError

with atheris.instrument_imports(include=["stoker"]):
    import gguf_targets

    from stoker.backends.bucketing.files import format_buckets, parse_buckets
    from stoker.checkpoint.adapter.files import locate_adapter
    from stoker.checkpoint.adapter.tensors import changes_digest, read_changes
    from stoker.checkpoint.weights import Weight
    from stoker.protocol.client_json import parse_client_json
    from stoker.protocol.errors import StokerError
    from stoker.protocol.kv_events.events import CacheId
    from stoker.protocol.kv_events.wire import decode_batch
    from stoker.protocol.packets import PacketReader, encode_packet
    from stoker.protocol.predictor import InferRequest, InferResponse
    from stoker.protocol.structured_outputs import Tool
    from stoker.protocol.worker_protocol import TensorQuery
    from stoker.router.placement.kv_index.index import KVIndex
    from stoker.tensor.kserve import grpc_messages, http_messages
    from stoker.text.tekken.chat_template import chat_template
    from stoker.text.tekken.file import Tekken, read_tekken
    from stoker.text.tekken.tokenizer_json import convert, with_right_pattern
    from stoker.text.tokenizer import Tokenizer
    from stoker.text.tool_parsers import formats, parser_for
    from stoker.text.tool_parsers.arguments import PythonParser
    from stoker.text.tool_parsers.grammar import ToolGrammarBuilder
    from stoker.text.tool_parsers.parser import OutputSpec

sys.path.append(str(Path(__file__).parents[1]))
from support.tekken import tekken

TEKKEN_BYTES = json.dumps(tekken(3)["vocab"][:256])[1:-1].encode()
TENSORS = [
    np.arange(4, dtype=np.float32).reshape(2, 2),
    np.array([-1, 2], np.int8),
    np.array([2**63], np.uint64),
    np.array([True, False]),
    np.array([b"", b"ab"], object),
]
REQUESTS = [InferRequest("m", "1", {"x": x}, {"y": 2}, {"priority": 1}, "id") for x in TENSORS]


def kv_events(data):
    """On into the index, which trusts what the decoder lets through."""
    index = KVIndex({}, 16)
    for _ in range(2):
        index.apply(CacheId("pod", "model"), decode_batch(data).events)


def kv_event_seeds():
    stored = {"type": "BlockStored", "block_hashes": [1, 2], "token_ids": [*range(4)]}
    stored |= {"block_size": 2, "medium": "GPU", "lora_name": "a", "extra_keys": [["a", "s"], None]}
    child = stored | {"block_hashes": [b"3" * 32, b"4" * 32], "parent_block_hash": 2}
    child |= {"group_idx": 1, "kv_cache_spec_kind": "sliding_window", "cache_salt": "s"}
    listed = ["BlockStored", [5], None, [[1, 2], [2, 3]], 2, 7, "CPU", {"cache_salt": "s"}]
    for events in ([stored, child], [listed, ["BlockRemoved", [5], "CPU"], ["AllBlocksCleared"]]):
        yield msgspec.msgpack.encode([1.5, events, 0])


def http_tensors(data):
    """The JSON ends at the first NUL. What is read is also written back."""
    header, _, binary = data.partition(b"\0")
    parsed = http_messages.read_request("m", "", header, memoryview(binary))
    http_messages.write_response(parsed, InferResponse("1", parsed.request.inputs))
    encode_packet(TensorQuery(parsed.request, False))  # as a router would


def http_tensor_seeds():
    for tensor in TENSORS:
        for is_binary in (False, True):
            parsed = http_messages.Parsed(REQUESTS[0], lambda _, answer=is_binary: answer)
            text, *rest = http_messages.write_response(parsed, InferResponse("1", {"x": tensor}))
            wanted = {"name": "x", "parameters": {"binary_data": is_binary, "classification": 1}}
            body = {"inputs": json.loads(text)["outputs"], "outputs": [wanted]}
            yield b"\0".join([json.dumps(body | {"parameters": {"a": 1}}).encode(), *rest])


def grpc_tensors(data):
    """Also with a large unknown field in front, which takes our own path through the bytes."""
    for payload in (data, b"\x7a\x80\x80\x04" + bytes(2**16) + data):
        with suppress(DecodeError):  # which the server answers as INVALID_ARGUMENT
            request = grpc_messages.read_unary_request(payload)
            grpc_messages.write_response(request, InferResponse("1", request.inputs), streamed=True)
            encode_packet(TensorQuery(request, False))


def grpc_tensor_seeds():
    yield from map(grpc_messages.write_request, REQUESTS)
    yield grpc_messages.write_request(InferRequest("m", "", {"x": TENSORS[0]}))
    entry = {"name": "x", "datatype": "INT8", "shape": [2], "contents": {"int_contents": [1, 2]}}
    yield grpc_messages.service_pb.ModelInferRequest(inputs=[entry]).SerializeToString()


def packets(data):
    reader = PacketReader(TensorQuery, 2**20)
    for chunk in (data[:7], data[7:40], data[40:]):
        list(reader.feed(chunk))


def packet_seeds():
    return (b"".join(encode_packet(TensorQuery(request, True))) for request in REQUESTS)


def bucket_files(data):
    assert parse_buckets(data.decode(errors="replace"), "the file")


def bucket_seeds():
    lines = ["(1, 128, 0)  # one", "([1, 2], range(1, 9, 2), range(0, 3)),"]
    yield format_buckets(lines).encode()


FORMATS = [each for each in vars(formats).values() if isinstance(each, formats.CallFormat)]
THOUGHTS = {formats.HARMONY: formats.HARMONY_CHANNELS, formats.GEMMA4: formats.THOUGHT_CHANNEL}
THOUGHTS[formats.MISTRAL_ARGS] = formats.MISTRAL_THINK
KINDS = {"s": {"type": "string"}, "n": {"type": "integer"}, "u": {"type": ["string", "null"]}}
TOOLS = [Tool("f", {"properties": KINDS}, False), Tool("g.h", {}, True)]


def tool_calls(data):
    """The first three bytes choose the format, the options and the size of the pieces."""
    which, options, step = data[:3].ljust(3)
    thinking = ("no", "may", "is")[(options >> 2) % 3]
    calls = FORMATS[which % len(FORMATS)]
    must_call = bool(options & 1)
    thoughts = THOUGHTS.get(calls, formats.THINK_TAGS)
    form = OutputSpec(thinking, calls, TOOLS, must_call, bool(options & 2), thoughts)
    text, step = data[3:].decode(errors="replace"), step % 8 + 1
    parser = parser_for(form)
    pieces = [parser.push(text[at : at + step]) for at in range(0, len(text), step)]
    msgspec.json.encode([*pieces, parser.push("", is_last=True)])


def tool_call_seeds():
    call = '{"name": "f", "arguments": {"s": "\\"}", "n": 1}}'
    values = "".join(f"<parameter={key}>\n1\n</parameter>\n" for key in KINDS)
    glm_values = "".join(f"<arg_key>{key}</arg_key>\n<arg_value>1</arg_value>" for key in KINDS)
    texts = {
        "hermes": f"<tool_call>\n{call}\n</tool_call>",
        "qwen-xml": f"<tool_call>\n<function=f>\n{values}</function>\n</tool_call>",
        "llama3": f"<|python_tag|>{call}; {call}".replace("arguments", "parameters"),
        "mistral": f"[TOOL_CALLS] [{call}, {call}]",
        "mistral-args": "[TOOL_CALLS]g.h[CALL_ID]abcDEF123[ARGS]{}",
        "granite": f"<|tool_call|>[{call}]",
        "gemma4": '<|tool_call>call:f{s:<|"|>}<|"|>,<|"|>:<|"|>:[1,{a:None}]}<tool_call|>',
        "harmony": "<|channel|>commentary<|message|>a<|end|><|start|>assistant to=functions.f"
        '<|channel|>commentary <|constrain|>json<|message|>{"n": 1}',
        "plain": call,
        "lfm2": r"""<|tool_call_start|>[f(s='it's \'\xe9\d', u={"a": [None, 1.5]}), g.h()]""",
        "olmo3": r'<function_calls>f(s="\u00e9\U0001f600", n=1)' "\ng.h()</function_calls>",
        "deepseek-v3.1": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{}",
        "deepseek-v3": "<｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{}\n```",
        "glm45": f"<tool_call>f\n{glm_values}</tool_call>",
        "glm4": 'f\n{"n": 1}<|assistant|>g.h\n{}',
    }
    for which, calls in enumerate(FORMATS):
        yield bytes([which, 1, 2]) + texts[calls.name].encode()
        tags = THOUGHTS.get(calls, formats.THINK_TAGS)
        end = "<|end|><|start|>assistant" if calls is formats.HARMONY else f"{tags.end}\n\n"
        yield bytes([which, 4, 0]) + f"{tags.begin}\na{end}{texts[calls.name]}".encode()


def gemma_schemas(data):
    try:
        schema = parse_client_json(data)
    except ValueError:
        return
    for is_strict in (False, True) if isinstance(schema, dict) else ():
        for syntax in ("json", "gemma", "xml", "glm", "python"):
            builder = ToolGrammarBuilder(str, lambda _: (True, 0), binds_lenient=True)
            builder.finish(builder.arguments(Tool("f", schema, is_strict), syntax)).encode()


def gemma_schema_seeds():
    for value in (
        {"type": "string", "pattern": "^[^a]\\d$", "minLength": 1, "maxLength": 2},
        {"type": ["array", "null"], "items": {"$ref": "#/$defs/a"}, "minItems": 1, "maxItems": 3},
        {"anyOf": [{"enum": [1, "a", [{"b": None}]]}, {"type": "number", "minimum": 0}]},
        {"allOf": [{"prefixItems": [True]}, {"required": ["x"], "additionalProperties": {}}]},
    ):
        yield json.dumps({"properties": {"a:": value}, "$defs": {"a": {"const": 1}}}).encode()


MATRICES = [Weight("m.q_proj.weight", (3, 2)), Weight("m.v_proj.weight", (1, 2))]


def adapters(data):
    """The config ends at the first NUL, and the tensors' header at the second."""
    config, header, values = [*data.split(b"\0", 2), b"", b""][:3]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "adapter_config.json").write_bytes(config)
        weights = len(header).to_bytes(8, "little") + header + values
        Path(folder, "adapter_model.safetensors").write_bytes(weights)
        files = locate_adapter(folder)
        changes_digest(read_changes(files.config, files.views(), MATRICES, dict, 4))


def adapter_seeds():
    shapes = {"m.q_proj": ((2, 2), (3, 2)), "m.v_proj": ((1, 2), (1, 1)), "visual.x": ((1,), (1,))}
    saved = safetensors.numpy.save(
        {
            f"base_model.model.{module}.lora_{part}.weight": np.ones(shape, dtype)
            for module, pair in shapes.items()
            for part, shape, dtype in zip("AB", pair, ("f2", "f4"), strict=True)
        }
    )
    end = 8 + int.from_bytes(saved[:8], "little")
    config = {
        "peft_type": "LORA",
        "r": 2,
        "lora_alpha": 4,
        "rank_pattern": {"^m.v_proj": 1},
        "use_dora": False,
    }
    more = {
        "alpha_pattern": {"(q|k)_\\w{1,4}": 0.5},
        "use_rslora": True,
        "init_lora_weights": "eva",
    }
    for each in (config, config | more):
        yield b"\0".join([json.dumps(each).encode(), saved[8:end], saved[end:]])


def pythonic_arguments(data):
    """The result must not depend on how the text is split."""
    text = data.decode(errors="replace")
    whole, parser, out, held = PythonParser().read(text)[0], PythonParser(), "", ""
    for letter in text:
        piece, held = parser.read(held + letter)
        out += piece
    assert out == whole


def pythonic_seeds():
    yield rb"""a='it's \'\xe9\d\U0001f600', b={"\u00e9": [None, 1.5, true]})"""


def tekken_files(data):
    """The input is a file without the 256 bytes that begin its vocabulary, which are put in."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "tekken.json")).write_bytes(data.replace(b'"BYTES"', TEKKEN_BYTES, 1))
        with_right_pattern(data.decode(errors="replace"))
        file = read_tekken(path, Tekken)
    chat_template(file)
    Tokenizer(convert(file), {}, {}, path).encode("abc 12", add_special_tokens=True)


def tekken_seeds():
    for version in (3, 15):
        file = tekken(version)
        yield json.dumps(file | {"vocab": ["BYTES", *file["vocab"][256:]]}).encode()


TARGETS = {
    "adapters": (adapters, adapter_seeds),
    "kv_events": (kv_events, kv_event_seeds),
    "http_tensors": (http_tensors, http_tensor_seeds),
    "grpc_tensors": (grpc_tensors, grpc_tensor_seeds),
    "packets": (packets, packet_seeds),
    "bucket_files": (bucket_files, bucket_seeds),
    "tool_calls": (tool_calls, tool_call_seeds),
    "gemma_schemas": (gemma_schemas, gemma_schema_seeds),
    "gguf_files": (gguf_targets.gguf_files, gguf_targets.file_seeds),
    "gguf_settings": (gguf_targets.gguf_settings, gguf_targets.setting_seeds),
    "pythonic_arguments": (pythonic_arguments, pythonic_seeds),
    "tekken_files": (tekken_files, tekken_seeds),
}


def main():
    name, corpus, *flags = sys.argv[1:]
    target, seeds = TARGETS[name]
    for number, seed in enumerate(seeds()):
        target(seed)  # one that was refused would lead nowhere
        Path(corpus, f"seed-{number}").write_bytes(seed)

    def run(data):
        with suppress(StokerError):
            target(data)

    atheris.Setup([sys.argv[0], corpus, *flags], run)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
