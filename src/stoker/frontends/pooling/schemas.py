"""Request bodies, with OpenAI's and vLLM's field names."""

from typing import Annotated, Any, Literal

from pydantic import Field

from stoker.core.errors import RequestError
from stoker.core.pooling import PoolingRequest
from stoker.frontends.bodies import Body


class _PoolingBody(Body):
    model: str | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "right"
    use_activation: bool = True
    prompt_name: str | None = None

    def _request(self, **own: Any) -> PoolingRequest:
        return PoolingRequest(
            model=self.model,
            truncate_to=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            use_activation=self.use_activation,
            prompt_name=self.prompt_name,
            **own,
        )


class EmbeddingBody(_PoolingBody):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    add_special_tokens: bool = True
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "native"

    def to_request(self) -> PoolingRequest:
        inputs = self.input if isinstance(self.input, list) else [self.input]
        kinds = set(map(type, inputs))
        if kinds == {int} and inputs is self.input:
            inputs = [inputs]
        elif kinds not in (set(), {str}, {list}):
            raise RequestError(
                "input must be a string, a list of token ids, or a list of either kind", "input"
            )
        return self._request(
            inputs=inputs, dimensions=self.dimensions, add_special_tokens=self.add_special_tokens
        )


class RerankBody(_PoolingBody):
    query: str
    documents: Any
    top_n: Annotated[int, Field(ge=0)] = 0  # 0: all
    return_documents: bool = True

    def to_request(self) -> PoolingRequest:
        given = self.documents if isinstance(self.documents, list) else [self.documents]
        return self._request(inputs=[_text(*each) for each in enumerate(given)], query=self.query)


def _text(index: int, document: object) -> str:
    is_wrapped = isinstance(document, dict) and document.keys() == {"text"}
    text = document["text"] if isinstance(document, dict) and is_wrapped else document
    if not isinstance(text, str):
        raise RequestError(
            f"documents[{index}] must be a string, or an object with only a text", "documents"
        )
    return text
