"""Pod scores over gRPC, as llm-d's `indexer.v1.IndexerService`."""

from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from stoker.protocol.client_json import MAX_BODY_BYTES
from stoker.protocol.errors import RequestError, TooLargeError
from stoker.protocol.request import TextPrompt
from stoker.router.scoring.base import Scorer, ScoreRequest
from stoker.server.grpc_server import unary

_SCHEMA = """
name: "indexer.proto" package: "indexer.v1" syntax: "proto3"
message_type {
  name: "GetPodScoresRequest"
  field { name: "prompt" number: 1 type: TYPE_STRING }
  field { name: "model_name" number: 2 type: TYPE_STRING }
  field { name: "pod_identifiers" number: 3 type: TYPE_STRING label: LABEL_REPEATED }
}
message_type {
  name: "PodScore"
  field { name: "pod" number: 1 type: TYPE_STRING }
  field { name: "score" number: 2 type: TYPE_DOUBLE }
}
message_type {
  name: "GetPodScoresResponse"
  field { name: "scores" number: 1 type: TYPE_MESSAGE type_name: "PodScore" label: LABEL_REPEATED }
}
"""


def scoring_service(scorer: Scorer) -> grpc.GenericRpcHandler:
    # A pool of its own, so that a client's generated stubs can be loaded in the same process.
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    response_type: Any
    request_type, response_type = (
        message_factory.GetMessageClass(pool.FindMessageTypeByName(f"indexer.v1.{name}"))
        for name in ("GetPodScoresRequest", "GetPodScoresResponse")
    )

    async def get_pod_scores(request: Any) -> Any:
        if not request.prompt:
            raise RequestError("the prompt is empty", "prompt")
        if request.ByteSize() > MAX_BODY_BYTES:
            raise TooLargeError(f"the message is larger than the limit of {MAX_BODY_BYTES} bytes")
        pods = list(request.pod_identifiers)
        scores = await scorer.score(
            ScoreRequest(TextPrompt(request.prompt), request.model_name, pods)
        )
        by_pod = scores.by_pod or {}
        return response_type(scores=[{"pod": pod, "score": by_pod[pod]} for pod in by_pod])

    methods = {"GetPodScores": unary(get_pod_scores, request_type)}
    return grpc.method_handlers_generic_handler("indexer.v1.IndexerService", methods)
