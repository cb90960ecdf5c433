import json
from itertools import combinations, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.server import error_line, run_stoker

from stoker import StokerError
from stoker.backends.bucketing import fitting, ranges
from stoker.backends.bucketing.calls import plan_calls
from stoker.backends.bucketing.files import format_buckets, parse_buckets
from stoker.backends.bucketing.shapes import Bucket, Buckets, Limits
from stoker.backends.bucketing.strategies import BucketSettings

GAUDI = Limits(
    max_num_seqs=4, max_num_batched_tokens=256, max_model_len=512, block_size=128, num_blocks=64
)


def test_ranges_are_gaudis_but_always_reach_the_top():
    assert ranges.linear(2, 32, 64) == [2, 4, 8, 16, 32, 64]
    assert ranges.linear(1, 32, 24) == [1, 2, 4, 8, 16, 24]
    assert ranges.linear(0, 2, 7) == [0, 2, 4, 6, 7]
    assert ranges.exponential(1, 2, 64, 7) == [1, 2, 4, 8, 12, 22, 36, 64]
    assert ranges.exponential(128, 128, 1000, 4) == [128, 256, 512, 1000]
    assert ranges.padding_aware(0, 8, 64, 16, 50) == [0, 1, 2, 4, 8, 16, 32, 48, 64]
    assert ranges.padding_aware(1, 2, 30, 8, 25) == [1, 2, 4, 6, 8, 12, 16, 22, 24, 30]


def test_gaudis_variables_choose_the_set():
    def buckets(**variables):
        named = {f"VLLM_{name}": str(value) for name, value in variables.items()}
        return BucketSettings.read(None, None, named).buckets(GAUDI)

    pairs = [(1, 1), (1, 4), (2, 4), (2, 8), (4, 4), (4, 8), (4, 12), (4, 16)]
    assert sorted(buckets(BUCKETING_STRATEGY="exp").decode) == [(n, 1, size) for n, size in pairs]
    tuned = buckets(
        BUCKETING_STRATEGY="exp",
        EXPONENTIAL_BUCKETING="false",
        PROMPT_BS_BUCKET_MAX=2,
        PROMPT_SEQ_BUCKET_STEP=64,
        PROMPT_CTX_BUCKET_MAX=0,
    )
    added_to_cover = (1, 256, 3)
    assert set(tuned.prompt) == {(1, 128, 0), (1, 192, 0), (1, 256, 0), (2, 128, 0), added_to_cover}
    for name, value in [
        ("BUCKETING_STRATEGY", "x"),
        ("DECODE_BS_BUCKET_STEP", 0),
        ("PROMPT_BS_BUCKET_MAX", -1),
    ]:
        with pytest.raises(StokerError, match=f"VLLM_{name[:9]}"):
            buckets(**{name: value})


def test_the_cheapest_fit_wins_over_the_first():
    buckets = Buckets.covering([Bucket(1, 256, 0), Bucket(2, 64, 0)], [], GAUDI)
    assert buckets.fit_prompt(Bucket(1, 50, 0)) == (2, 64, 0)


@st.composite
def steps(draw):
    size, length = draw(st.sampled_from([4, 32, 128])), draw(st.integers(1, 700))
    limits = Limits(
        max_num_seqs=draw(st.integers(1, 9)),
        max_num_batched_tokens=draw(st.integers(1, 300)),
        max_model_len=length,
        block_size=size,
        num_blocks=draw(st.integers(-(-length // size), 200)),
    )
    budget, pasts, lengths = limits.max_num_batched_tokens, [], []
    while budget and len(lengths) < limits.max_num_seqs:
        most = min(budget, length)
        lengths.append(draw(st.sampled_from([1, 1, most]) | st.integers(1, most)))
        pasts.append(draw(st.just(length - lengths[-1]) | st.integers(0, length - lengths[-1])))
        budget -= lengths[-1]
    return limits, pasts, lengths


listed = st.lists(st.builds(Bucket, st.integers(1, 9), st.integers(1, 90), st.integers(0, 20)))


@settings(max_examples=300)
@given(steps(), st.sampled_from(["compact", "exp", "lin", "pad"]), listed)
def test_every_step_within_the_limits_has_its_buckets(step, strategy, from_file):
    limits, pasts, lengths = step
    buckets, size = BucketSettings(strategy, tuple(from_file)).buckets(limits), limits.block_size
    for fit in (buckets.fit_tokens, buckets.fit_rows):
        assert sum(lengths) <= fit(sum(lengths)) <= limits.max_num_batched_tokens
    calls = plan_calls(buckets, pasts, lengths)
    assert sorted(i for call in calls for i in call.sequences) == list(range(len(lengths)))
    for bucket, members in calls:
        assert bucket in (*buckets.prompt, *buckets.decode) and len(members) <= bucket.batch
        assert max(lengths[i] for i in members) <= bucket.query
        blocks = [pasts[i] // size for i in members]
        assert (max(blocks) if bucket.query > 1 else sum(blocks) + len(blocks)) <= bucket.blocks


@pytest.mark.parametrize("strategy", ["compact", "exp", "lin", "pad"])
def test_every_short_context_has_buckets_that_can_run_and_be_printed(strategy):
    for length, (seqs, budget) in product(range(1, 18), [(1, 1), (1, 2), (3, 1), (2, 64)]):
        limits = Limits(
            max_num_seqs=seqs,
            max_num_batched_tokens=budget,
            max_model_len=length,
            block_size=4,
            num_blocks=-(-length // 4),
        )
        buckets = BucketSettings(strategy).buckets(limits)
        # A prompt bucket of one token would be run as a decode bucket without blocks.
        assert all(each.query > 1 for each in buckets.prompt)
        assert all(each.blocks for each in buckets.decode)
        listed = (*buckets.prompt, *buckets.decode)
        reread = parse_buckets(format_buckets(str(tuple(each)) for each in listed), "printed")
        assert BucketSettings(strategy, tuple(reread)).buckets(limits).prompt == buckets.prompt
        for count in range(1, min(budget, length) + 1):
            assert plan_calls(buckets, [length - count], [count])


def test_a_file_multiplies_out_as_an_editor_saves_it(tmp_path):
    text = "# tuned\r\n\r\n (1, [64, 128], range(0, 3, 2))  # prompts\r\n(4, 1, 16),\r\n"
    (tmp_path / "buckets").write_bytes(text.encode("utf-8-sig"))
    found = BucketSettings.read(None, None, {"VLLM_BUCKETING_FROM_FILE": str(tmp_path / "buckets")})
    assert found.listed == ((1, 64, 0), (1, 64, 2), (1, 128, 0), (1, 128, 2), (4, 1, 16))


@pytest.mark.parametrize(
    "line",
    [
        *("(1, 2)", "(1, -2, 0)", "(0, 2, 0)", "(1, 2.5, 0)", "(1, 2, True)", "(1, [], 0)", "\0"),
        *("(1, range(1, 5, 0), 0)", "(1, range(2, 9999), range(0, 9999))", "(1, exit(), 0)"),
        pytest.param("(" * 5000, id="deep"),
    ],
)
def test_a_bad_line_is_reported_with_its_number(line):
    with pytest.raises(StokerError, match="tuning, line 3: "):
        parse_buckets(f"(1, 2, 0)\n\n{line}\n", "tuning")


@given(st.lists(st.integers(2, 40), min_size=1, max_size=12), st.integers(1, 4))
def test_fitted_sizes_are_the_best_there_are(lengths, count):
    sizes = fitting.fit_sizes(lengths, count, 40)
    choices = (each for n in range(count) for each in combinations(sorted(set(lengths)), n))
    assert len(sizes) <= count and sizes[-1] == 40
    assert fitting.padding(sizes, lengths) == min(
        fitting.padding([*c, 40], lengths) for c in choices
    )


def test_the_command_fits_a_file_that_it_then_prints_the_set_of(tmp_path):
    trace, file = tmp_path / "trace.jsonl", tmp_path / "buckets"
    trace.write_text("".join(json.dumps({"input_length": n}) + "\n" for n in (9, 10, 10, 99, 300)))
    assert run_stoker("buckets", "fit", trace, "--count", 3, "-o", file).returncode == 0
    assert parse_buckets(file.read_text(), file) == [(1, 10, 0), (1, 99, 0), (1, 300, 0)]
    printed = run_stoker("buckets", "--bucket-file", file, "--max-model-len", 512).stdout
    prompts = [each for each in parse_buckets(printed, "printed") if each.query > 1]
    assert prompts == [(1, 10, 0), (1, 99, 0), (1, 256, 15)]
    chunked = run_stoker("buckets", "fit", trace, "--count", 3, "--max-num-batched-tokens", 128)
    assert {each.query for each in parse_buckets(chunked.stdout, "chunked")} == {10, 44, 128}
    assert "raise --max-model-len" in error_line(
        run_stoker("buckets", "fit", trace, "--max-model-len=9")
    )
