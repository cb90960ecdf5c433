"""Files made by llama.cpp's own converter, against the checkpoints that they came from.

LLAMA_CPP_PATH is the converter's folder, which `.ci/run outside_programs` installs.
"""

import functools
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file
from support import embedders, quantized
from support.families import FAMILIES
from support.server import EXACT, Server
from support.steps import open_backend, relative_error, run_together
from support.tiny import (
    CHAT_TEMPLATE,
    VOCAB_SIZE,
    random_tokens,
    reference_logits,
    save_tiny_checkpoint,
    save_tiny_tokenizer,
)
from support.tokenizers_in_use import save_sentencepiece_tokenizer
from support.vision import (
    VISION_FAMILIES,
    random_picture,
    reference_answer,
    reference_processor,
    save_vision_checkpoint,
    user_message,
)

from stoker import LLM, SamplingParams
from stoker.checkpoint.gguf.header import read_header
from stoker.checkpoint.gguf.tokenizer import tokenizer_json
from stoker.checkpoint.gguf.vocabulary import Vocabulary
from stoker.checkpoint.loader import locate
from stoker.models import describe_model
from stoker.models.vision import describe_tower
from stoker.protocol.errors import StokerError
from stoker.text.tokenizer import Tokenizer

pytestmark = pytest.mark.outside

PROMPTS = [random_tokens(length, seed=length) for length in (150, 33)]
TEXTS = [json.__doc__[:900], " Two  spaces,\n\n\tcafé, 字, 😀 and 12345. ", "x"]

NOT_CONVERTED = {
    "ministral": "the converter does not take MinistralForCausalLM",
    "qwen4": "the converter takes only the Qwen4 with experts",
}
# What a file does not record is set as llama.cpp assumes it, which is as published models have it.
AS_ASSUMED = {
    "mistral-window": {"sliding_window": None},
    "mixtral": {"sliding_window": None},
    "qwen2-late-window": {"use_sliding_window": False},
    "qwen3-moe": {"norm_topk_prob": True, "mlp_only_layers": []},
    "granite4-no-rope": {"position_embedding_type": "rope"},
    "gpt-oss": {"swiglu_limit": 7.0},
    "gemma3": {"query_pre_attn_scalar": 64, "num_hidden_layers": 6, "layer_types": None},
    "qwen4-moe": {
        "model_type": "qwen4_exp_text",
        "output_gate_type": "sigmoid",
        "indexer_kv_heads": 1,
        "indexer_compress_ratio": 4,
    },
}
# A tiny vision family, and the keys of its config to replace.
VISION_MODELS = {name: (name, {}) for name in VISION_FAMILIES} | {
    "mistral-small": (
        "mistral3",
        {
            "multimodal_projector_bias": False,
            "text_config": {"model_type": "mistral", "head_dim": 32, "sliding_window": None},
        },
    ),
    "qwen3.5-moe": (
        "qwen3.5",
        {
            "model_type": "qwen3_5_moe",
            "text_config": VISION_FAMILIES["qwen3.5"].config["text_config"]
            | {"model_type": "qwen3_5_moe_text", "num_experts": 4, "num_experts_per_tok": 2}
            | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
        },
    ),
}


@pytest.fixture(scope="module")
def llama_cpp():
    if not (folder := os.environ.get("LLAMA_CPP_PATH")):
        pytest.skip("LLAMA_CPP_PATH is not set")
    return Path(folder)


@pytest.fixture(scope="module")
def convert(llama_cpp, tmp_path_factory):
    """Gives the first file, which is in a folder of its own."""
    command = [sys.executable, Path(__file__).with_name("convert_to_gguf.py"), llama_cpp]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, **pipes) as process:

        def run(folder, kind="f32", *flags):
            target = tmp_path_factory.mktemp("gguf")
            arguments = [folder, "--outtype", kind, "--outfile", target / "model.gguf", *flags]
            print(json.dumps(list(map(str, arguments))), file=process.stdin, flush=True)
            failure = json.loads(process.stdout.readline())
            assert failure is None, failure
            return min(target.iterdir())

        yield run


@pytest.fixture
def train_sentencepiece(llama_cpp, monkeypatch):
    monkeypatch.syspath_prepend(llama_cpp / "packages")
    import sentencepiece

    def train(path, **settings):
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(json.__doc__.splitlines()),
            model_writer=model,
            **{"num_threads": 1, "minloglevel": 2} | settings,
        )
        path.write_bytes(model.getvalue())
        path.with_name("tokenizer.json").unlink()
        return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())

    return train


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def save_gemma4_tokenizer(folder, special_tokens):
    save_sentencepiece_tokenizer(folder, metaspace=False)
    tokenizer = embedders.read_tokenizer(folder)
    tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    tokenizer.add_special_tokens(special_tokens)
    tokenizer.save(str(folder / "tokenizer.json"))
    roles = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    update_json(folder / "tokenizer_config.json", **roles)
    return tokenizer


def save_family(name, folder):
    """With whatever else the converter expects of the family's published checkpoints."""
    save_tiny_checkpoint(folder, **FAMILIES[name] | AS_ASSUMED.get(name, {}))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    if name.startswith("gemma4"):
        save_gemma4_tokenizer(folder, ["<|turn>", "<|channel>", "<channel|>"])
    elif name.startswith("glm"):
        tokenizer = embedders.read_tokenizer(folder)
        tokenizer.add_special_tokens(["[gMASK]", "<|user|>", "<|observation|>"])
        tokenizer.save(str(folder / "tokenizer.json"))
    elif name.startswith("phi"):
        settings["tokenizer_class"] = "GPT2Tokenizer"
    update_json(folder / "tokenizer_config.json", **settings)
    if name.startswith("granite4"):  # transformers 5 saves other names than the published ones
        update_json(folder / "config.json", layer_types=FAMILIES[name]["layer_types"])
    if name == "gemma4-unified":
        update_json(folder / "config.json", architectures=["Gemma4UnifiedForConditionalGeneration"])
    return folder


def flags_for(name):
    """The tiny checkpoints have no MTP head."""
    return ["--no-mtp"] * name.startswith(("qwen3.5", "qwen3-next", "qwen4", "glm4-moe"))


def logit_errors(path, folder, **options):
    backend = open_backend(path, threads=1, **options or {"backend": "torch"})
    actual = np.concatenate(run_together(backend, PROMPTS, [150]))
    return relative_error(actual, np.concatenate(reference_logits(folder, PROMPTS)))


def encoded(model, texts=TEXTS):
    tokenizer = Tokenizer.read(locate(str(model)).tokenizer_folder)
    return [tokenizer.encode(text, add_special_tokens=True) for text in texts]


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in NOT_CONVERTED])
def test_a_family_gives_the_same_tokens_and_logits(name, convert, tmp_path):
    import transformers

    path = convert(save_family(name, tmp_path), "f32", *flags_for(name))
    assert logit_errors(path, tmp_path).max() < 1e-4
    texts = [*TEXTS, "a<|im_end|>\n<s> b<|channel>"]
    assert encoded(path, texts) == encoded(tmp_path, texts)
    # vLLM and SGLang read the same files through transformers.
    folder = locate(str(path)).tokenizer_folder
    assert transformers.AutoConfig.from_pretrained(folder).vocab_size == VOCAB_SIZE
    made, original = map(transformers.AutoTokenizer.from_pretrained, (folder, tmp_path))
    assert made(texts).input_ids in (encoded(path, texts), original(texts).input_ids)
    assert made.chat_template == CHAT_TEMPLATE


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("llama-biased-linear-rope", ["--fuse-qkv"]),
        ("qwen3.5-moe", ["--fuse-qkv", "--fuse-gate-up-exps"]),
        ("llama3", ["--split-max-tensors", "5", "--no-tensor-first-split"]),
    ],
)
def test_fused_and_split_files_give_the_same_logits(name, flags, convert, tmp_path):
    path = convert(save_family(name, tmp_path), "f32", *flags, *flags_for(name))
    assert logit_errors(path, tmp_path).max() < 1e-4


@pytest.mark.parametrize("name", ["llama2", "qwen3.5-moe", "deepseek-v3"])
@pytest.mark.parametrize(("kind", "limit"), [("f16", 2**-11), ("bf16", 2**-8), ("q8_0", 1 / 200)])
def test_each_weight_is_within_its_types_error(name, kind, limit, convert, tmp_path):
    """These three have rows, columns and heads moved. `limit` is a share of the largest value."""
    original = locate(str(save_family(name, tmp_path)))
    made = locate(str(convert(tmp_path, kind, *flags_for(name))))
    model = describe_model(original.config)
    expected = original.tensors(model.weights_mapper)
    actual = made.tensors(describe_model(made.config).weights_mapper)
    for weight in model.weights:
        values = expected.read(weight)
        assert np.abs(actual.read(weight) - values).max() <= limit * np.abs(values).max(), weight
    assert actual.bits(model.embedding) == (8.5 if kind == "q8_0" else None)


def test_gpt_oss_keeps_its_mxfp4_experts(convert, tmp_path):
    import torch

    stored = quantized.load(save_family("gpt-oss", tmp_path))
    for name in [name for name in stored if name.endswith("_proj")]:
        count, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    quantized.save(tmp_path, stored, quantization_config={"quant_method": "mxfp4"})
    original, made = locate(str(tmp_path)), locate(str(convert(tmp_path)))
    model = describe_model(made.config)
    expected, actual = (each.tensors(model.weights_mapper) for each in (original, made))
    for weight in model.weights:
        np.testing.assert_array_equal(actual.read(weight), expected.read(weight), weight.name)
        assert actual.bits(weight) == (4.25 if weight.is_expert else None)


def test_an_mtp_head_is_read_from_the_models_file(convert, tmp_path):
    original = locate(str(save_family("qwen3.5", tmp_path)))
    model, rng = describe_model(original.config), np.random.default_rng(0)
    added = {
        weight.name.replace("model.layers.3.", "mtp.layers.0."): rng.random(
            weight.shape, np.float32
        )
        for weight in model.describe_mtp(model).weights
    }
    save_file(load_file(tmp_path / "model.safetensors") | added, tmp_path / "model.safetensors")
    heads = []
    for checkpoint in locate(str(tmp_path)), locate(str(convert(tmp_path))):
        model = describe_model(checkpoint.config)
        head = model.describe_mtp(model)
        tensors = checkpoint.tensors(head.weights_mapper)
        heads.append({weight.name: tensors.read(weight) for weight in head.weights})
    assert "mtp.fc.weight" in heads[0]
    for name, values in heads[0].items():
        np.testing.assert_allclose(heads[1][name], values, atol=2e-7, err_msg=name)
    with pytest.raises(StokerError, match="holds only an MTP head"):
        locate(str(convert(tmp_path, "f32", "--mtp")))


@pytest.mark.parametrize(("name", "has_prefix"), [("llama2", True), ("gemma3", False)])
def test_sentencepiece_gives_the_same_tokens(
    name, has_prefix, convert, train_sentencepiece, tmp_path
):
    symbols = [] if has_prefix else ["▁▁", "▁▁▁", "\n\n"]  # as Gemma has
    original = train_sentencepiece(
        save_family(name, tmp_path) / "tokenizer.model",
        model_type="bpe",
        vocab_size=VOCAB_SIZE,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=has_prefix,
        user_defined_symbols=symbols,
    )
    added = {original.piece_to_id(symbol): {"content": symbol} for symbol in symbols}
    update_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=added)
    path = convert(tmp_path)
    assert encoded(path) == original.encode(TEXTS, add_bos=True)
    tokenizer = Tokenizer.read(locate(str(path)).tokenizer_folder)
    assert [tokenizer.decode(ids[1:]) for ids in encoded(path)] == TEXTS


def save_vision_family(name, folder, **text):
    """With whatever else the converter expects of the family's published checkpoints."""
    name, changes = VISION_MODELS[name]
    family = VISION_FAMILIES[name]
    config = family.config | changes
    config["text_config"] = config["text_config"] | AS_ASSUMED.get(name, {}) | text
    if name == "idefics3":
        config["text_config"]["architectures"] = ["LlamaForCausalLM"]
    if name == "mistral3":  # the converter knows linear_2 only in a tower that has a layer 2
        config["vision_config"] = config["vision_config"] | {"num_hidden_layers": 3}
    save_vision_checkpoint(folder, name, **config)
    update_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    tensors = load_file(folder / "model.safetensors")
    if name.startswith("gemma4"):
        tokenizer = save_gemma4_tokenizer(folder, list(family.tokens.values()))
        update_json(folder / "config.json", image_token_id=tokenizer.token_to_id("<|image|>"))
        update_json(folder / "tokenizer_config.json", pad_token="<unk>")
        update_json(folder / "tokenizer.json", post_processor=None)  # a chat gets no BOS from it
    if name == "gemma4-unified":
        update_json(folder / "config.json", audio_config={"audio_embed_dim": 8})
    if name == "gemma3":
        update_json(folder / "preprocessor_config.json", image_seq_length=36)
        rounded = "multi_modal_projector.mm_input_projection_weight"  # even in a float32 file
        tensors[rounded] = tensors[rounded].astype(np.float16).astype(np.float32)
        tensors = {k.replace("_tower.", "_tower.vision_model."): v for k, v in tensors.items()}
    if name == "qwen3-vl-moe":
        tensors |= {k: v.swapaxes(1, 2).copy() for k, v in tensors.items() if ".experts." in k}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def vision_files(convert, tmp_path_factory):
    """Gives a family's checkpoint, its float32 GGUF file, and an mmproj file of a type."""

    @functools.cache
    def convert_model(name):
        folder = save_vision_family(name, tmp_path_factory.mktemp(name))
        return folder, str(convert(folder, "f32", *flags_for(name)))

    @functools.cache
    def convert_both(name, kind="f32"):
        folder, model = convert_model(name)
        return folder, model, str(convert(folder, kind, "--mmproj"))

    return convert_both


def tower_tensors(checkpoint):
    """Without the prefixes that differ between releases of transformers."""
    return {
        re.sub(r"^model\.|(?<=vision_tower\.)vision_model\.", "", name): view
        for name, view in checkpoint._read_views().items()
        if re.search("vision|visual|connector|projector", name)
    }


def assert_same_tower(made, original, limit):
    """`limit` is a share of a tensor's largest value."""
    actual, expected = tower_tensors(made), tower_tensors(original)
    assert actual.keys() == expected.keys()
    for name, view in actual.items():
        values, wanted = view.read_all(), expected[name].read_all()
        assert view.shape == values.shape == wanted.shape, name
        assert np.abs(values.astype(np.float32) - wanted).max() <= limit * np.abs(wanted).max(), (
            name
        )
        if view.shape:
            np.testing.assert_array_equal(view.read((slice(1, 2),)), values[1:2], name)


def unrecorded_settings(name):
    """The tiny processors' limits, which no file records."""
    family = VISION_FAMILIES[VISION_MODELS[name][0]]
    key = {"Gemma4": "max_soft_tokens", "Qwen3VL": "size"}.get(family.processor)
    return {key: family.settings[key]} if key else {}


@pytest.mark.parametrize("name", VISION_MODELS)
def test_a_vision_family_gives_the_same_tower_and_settings(name, vision_files):
    import transformers

    folder, model, mmproj = vision_files(name)
    original, made = locate(str(folder)), locate(model, mmproj=mmproj)
    assert_same_tower(made, original, 2**-22)  # adding 1 to a norm's weights rounds them
    processors = describe_tower(made, unrecorded_settings(name)), describe_tower(original, {})
    assert processors[0].processor == processors[1].processor
    actual, expected = map(transformers.AutoConfig.from_pretrained, (made.folder, folder))
    assert (type(actual), actual.architectures) == (type(expected), expected.architectures)
    assert actual.image_token_id == expected.image_token_id
    assert type(actual.text_config) is type(expected.text_config)
    expected.vision_config.dtype = None
    assert actual.vision_config.to_dict() == expected.vision_config.to_dict()


@pytest.mark.parametrize("name", VISION_MODELS)
def test_a_picture_through_a_tower_gives_the_same_tokens_and_logits(name, vision_files, tmp_path):
    folder, model, mmproj = vision_files(name)
    (tmp_path / "model.gguf").symlink_to(model)
    (tmp_path / "mmproj-F32.gguf").symlink_to(mmproj)
    # With seed 0, two experts tie to 1e-8 for one token, and the CPU's rounding picks one.
    content = ["Look: ", random_picture(70, 45, seed=2), " What is it?"]
    options = {"backend": "torch", "threads": 1, "kv_cache_tokens": 1024}
    llm = LLM(tmp_path, mm_processor_kwargs=unrecorded_settings(name), **options)
    sampling = SamplingParams(max_tokens=3, temperature=0, ignore_eos=True, logprobs=20)
    (result,) = llm.chat([user_message(*content)], sampling, use_tqdm=False)
    answer = result.outputs[0]
    processor = reference_processor(folder, VISION_MODELS[name][0])
    token_ids, logits = reference_answer(folder, processor, content, answer.token_ids[:-1])
    assert list(result.prompt_token_ids) == token_ids
    for row, expected in zip(answer.logprobs, logits[-3:], strict=True):
        expected = (expected - np.logaddexp.reduce(expected))[list(row)]
        np.testing.assert_allclose([each.logprob for each in row.values()], expected, atol=1e-4)


@pytest.mark.parametrize("name", ["gemma4-unified", "mistral3", "qwen3-vl"])
@pytest.mark.parametrize(("kind", "limit"), [("f16", 2**-11), ("bf16", 2**-8), ("q8_0", 1 / 200)])
def test_each_weight_of_a_tower_is_within_its_types_error(name, kind, limit, vision_files):
    """These three have rows, columns and frames moved."""
    folder, model, mmproj = vision_files(name, kind)
    assert_same_tower(locate(model, mmproj=mmproj), locate(str(folder)), limit)


@pytest.mark.parametrize("name", ["qwen3-vl", "qwen3-vl-moe"])
def test_qwen3_vl_without_its_tower_gives_the_same_logits(name, vision_files):
    folder, model, _ = vision_files(name)
    assert logit_errors(model, folder).max() < 1e-4


@pytest.mark.parametrize("vocab_size", [VOCAB_SIZE - 3, VOCAB_SIZE])
def test_gemma3_gets_the_image_token_that_only_its_tower_needs(
    vocab_size, vision_files, convert, tmp_path
):
    """The tokenizer has `VOCAB_SIZE - 3` tokens, so only the smaller model lacks a row for it."""
    save_vision_family("gemma3", tmp_path, vocab_size=vocab_size)
    save_tiny_tokenizer(tmp_path, ["<start_of_image>", "<end_of_image>"])
    update_json(tmp_path / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    made = locate(str(convert(tmp_path, "q8_0")), mmproj=vision_files("gemma3")[2])
    token_id = made.config.get("image_token_index")
    assert encoded(made.folder, ["<image_soft_token>"]) == [[token_id]] == [[VOCAB_SIZE - 3]]
    model = describe_model(made.config)
    tensors = made.tensors(model.weights_mapper)
    tensors.check(model.weights)
    assert model.vocab_size == max(vocab_size, token_id + 1)
    assert tensors.read_rows(model.embedding.name, [token_id]).any() == (vocab_size > token_id)
    assert tensors.bits(model.embedding) == 8.5


def save_wordpiece_tokenizer(folder):
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokenizer = tokenizers.BertWordPieceTokenizer()
    tokenizer.train_from_iterator([json.__doc__], 300, special_tokens=special, show_progress=False)
    tokenizer = tokenizers.BertWordPieceTokenizer(tokenizer.get_vocab())
    tokenizer.save(str(folder / "tokenizer.json"))
    embedders.write_json(folder / "tokenizer_config.json", {"tokenizer_class": "BertTokenizer"})


def save_unigram_tokenizer(folder, train_sentencepiece):
    """Gives the ids of a text, which XLM-RoBERTa shifts by one from SentencePiece's."""
    original = train_sentencepiece(folder / "sentencepiece.bpe.model", vocab_size=200)
    ids = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "unk_token_id": 3}
    update_json(folder / "config.json", **ids)
    return lambda text: [at + 1 if at else 3 for at in original.encode(text)]


def pooled(path, route, *flags, **body):
    with Server(path, *EXACT, *flags) as server:
        reply = server.post(route, **body)
    assert reply.status == 200, reply.text
    return reply.json


@pytest.mark.parametrize(("model_type", "mode"), [("bert", "mean"), ("qwen3", "lasttoken")])
def test_an_embedder_gives_the_same_embeddings(model_type, mode, convert, tmp_path):
    if model_type == "bert":
        save_wordpiece_tokenizer(embedders.save_pooled_model(tmp_path))
    else:
        embedders.save_pooled_model(tmp_path, "qwen3", num_key_value_heads=1, head_dim=32)
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<|endoftext|>"}
        update_json(tmp_path / "tokenizer_config.json", **settings)
    embedders.save_modules(tmp_path, ("Pooling", {"pooling_mode": mode}))
    texts = [*embedders.TEXTS, TEXTS[1]]
    reply = pooled(convert(tmp_path), "/v1/embeddings", input=texts)
    states = embedders.reference_states(tmp_path, texts)
    expected = np.array([each.mean(0) if mode == "mean" else each[-1] for each in states])
    actual = [each["embedding"] for each in reply["data"]]
    np.testing.assert_allclose(actual, embedders.unit(expected), atol=1e-5)


def test_an_xlm_roberta_reranker_gives_the_same_scores(convert, train_sentencepiece, tmp_path):
    import torch
    import transformers

    embedders.save_reranker(tmp_path, "xlm-roberta", type_vocab_size=1)
    encode = save_unigram_tokenizer(tmp_path, train_sentencepiece)
    texts = [embedders.TEXTS[2], TEXTS[1], "ﬁve Ｊ"]
    reply = pooled(convert(tmp_path), "/v1/rerank", query=embedders.QUERY, documents=texts)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    for result in reply["results"]:
        ids = [0, *encode(embedders.QUERY), 2, 2, *encode(texts[result["index"]]), 2]
        expected = model(torch.tensor([ids])).logits.sigmoid().item()
        assert result["relevance_score"] == pytest.approx(expected, abs=1e-5)
    assert len(reply["results"]) == len(texts)


def test_a_classifier_keeps_its_labels(convert, train_sentencepiece, tmp_path):
    labels = {0: "calm", 1: "glad", 2: "sad"}
    kind = "AutoModelForSequenceClassification"
    embedders.save_pooled_model(tmp_path, "xlm-roberta", kind, type_vocab_size=1, id2label=labels)
    save_unigram_tokenizer(tmp_path, train_sentencepiece)
    config = locate(str(convert(tmp_path))).config
    assert config.get("id2label") == {str(at): label for at, label in labels.items()}


def test_a_bert_reranker_is_refused_because_the_converter_drops_its_pooler(convert, tmp_path):
    save_wordpiece_tokenizer(embedders.save_reranker(tmp_path))
    with pytest.raises(StokerError, match="left out this BERT reranker's pooler"):
        locate(str(convert(tmp_path)))


def test_a_qwen3_reranker_gives_the_same_scores(convert, tmp_path):
    (folder := tmp_path / "Qwen3-Reranker").mkdir()  # the converter goes by the name
    tokenizer = embedders.read_tokenizer(save_family("qwen3", folder))
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save(str(folder / "tokenizer.json"))
    body = {"query": embedders.QUERY, "documents": embedders.TEXTS[:3]}
    actual = pooled(convert(folder), "/v1/rerank", **body)["results"]
    expected = pooled(folder, "/v1/rerank", "--convert", "classify", **body)["results"]
    assert [each["index"] for each in actual] == [each["index"] for each in expected]
    scores = [[each["relevance_score"] for each in results] for results in (actual, expected)]
    np.testing.assert_allclose(*scores, atol=1e-5)


@pytest.mark.parametrize(
    "name",
    [
        "llama-bpe",
        "llama-spm",
        "qwen2",
        "phi-3",
        "gemma-4",
        "starcoder",
        "deepseek-coder",
        "bert-bge",
    ],
)
def test_a_real_vocabulary_gives_llama_cpps_tokens(llama_cpp, name):
    path = llama_cpp / "models" / f"ggml-vocab-{name}.gguf"
    made = tokenizer_json(Vocabulary(read_header(path, name).metadata, name))
    end = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(end).split(end)
    expected = [list(map(int, row.split())) for row in Path(f"{path}.out").read_text().splitlines()]
    encoded = tokenizers.Tokenizer.from_str(made).encode_batch(texts, add_special_tokens=False)
    assert len(texts) > 40 and [each.ids for each in encoded] == expected
