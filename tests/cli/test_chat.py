"""`stoker chat`, fed through a pipe."""

import re

from support.server import run_stoker

from stoker import LLM, SamplingParams

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def test_a_conversation(tiny_llama):
    llm = LLM(tiny_llama, threads=1, enable_prefix_caching=False)

    def reply(*turns):
        roles = ["system", "user", "assistant", "user"]
        messages = [{"role": r, "content": t} for r, t in zip(roles, ["Hm", *turns], strict=False)]
        return llm.chat(messages, SamplingParams(temperature=0, max_tokens=20))[0].outputs[0].text

    first, fresh = reply("one"), reply("two")
    second = reply("one", first, "two")
    assert second != fresh

    flags = ["--temperature", 0, "--max-tokens", 20, "--system-prompt", "Hm", "--threads", 1]
    lines = ["one", "", "~" * 600, "\udcff", "two", "/clear", "two", "/exit", "unread"]
    result = run_stoker(
        "chat", tiny_llama, *flags, "--no-enable-prefix-caching", stdin="\n".join(lines)
    )
    assert result.returncode == 0
    assert result.stdout == CONTROL.sub("", f"{first}\n{second}\n{fresh}\n")
    assert re.search(r"error: .* 512 tokens.*/clear", result.stderr)
    assert "error: the prompt is not valid Unicode" in result.stderr
    assert "stopped at the token limit" in result.stderr
