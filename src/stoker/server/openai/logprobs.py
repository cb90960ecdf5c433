"""Logprobs in their three wire formats."""

from stoker.protocol.client_json import Json
from stoker.protocol.outputs import Logprob, PromptReport, TokenLogprobs


def chat_logprobs(entries: list[TokenLogprobs]) -> Json:
    def spell(entry: Logprob) -> Json:
        return {
            "token": entry.decoded_token,
            "logprob": entry.logprob,
            "bytes": list(entry.token_bytes),
        }

    content = [
        {**spell(item.token), "top_logprobs": list(map(spell, item.top))} for item in entries
    ]
    return {"content": content}


class CompletionLogprobs:
    """One choice's, across chunks: `text_offset` runs on from one to the next."""

    def __init__(self, num_top: int) -> None:
        self._num_top = num_top
        self._offset = 0

    def format(self, entries: list[TokenLogprobs], echoed: PromptReport | None) -> Json:
        body: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        if echoed is not None:
            self._append(body, echoed.first_token, None, None)
            entries = [*(echoed.logprobs or ()), *entries]
        for entry in entries:
            top = [*entry.top[: self._num_top], entry.token]
            spelled = {_label(item.token_bytes): item.logprob for item in top}
            self._append(body, entry.token.token_bytes, entry.token.logprob, spelled)
        return body

    def _append(self, body: Json, token: bytes, logprob: float | None, top: Json | None) -> None:
        body["tokens"].append(_label(token))
        body["token_logprobs"].append(logprob)
        body["top_logprobs"].append(top)
        body["text_offset"].append(self._offset)
        self._offset += sum(byte & 0xC0 != 0x80 for byte in token)  # bytes that start a character


def _label(token: bytes) -> str:
    """Parts of characters are spelled as OpenAI does, which keeps them apart as keys."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


def prompt_logprobs(entries: list[TokenLogprobs]) -> list[Json | None]:
    """vLLM's format: for each position, token id to logprob, the prompt's own token first."""

    def position(entry: TokenLogprobs) -> Json:
        return {
            str(item.token_id): {
                "logprob": item.logprob,
                "rank": item.rank,
                "decoded_token": item.decoded_token,
            }
            for item in (entry.token, *entry.top)
        }

    return [None, *map(position, entries)]
