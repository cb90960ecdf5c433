"""Pod scores over gRPC, as llm-d's `indexer.v1.IndexerService`."""

from typing import Any

import grpc

from stoker.protocol.client_json import MAX_BODY_BYTES
from stoker.protocol.errors import RequestError, TooLargeError
from stoker.protocol.request import TextPrompt
from stoker.router.router import Router
from stoker.router.scoring.scorer import ScoreRequest
from stoker.server.grpc_server import message_types, unary

_MESSAGES = {
    "GetPodScoresRequest": {
        "prompt": (1, "string"),
        "model_name": (2, "string"),
        "pod_identifiers": (3, "repeated string"),
    },
    "PodScore": {"pod": (1, "string"), "score": (2, "double")},
    "GetPodScoresResponse": {"scores": (1, "repeated PodScore")},
}


def scoring_service(scorer: Router) -> grpc.GenericRpcHandler:
    types = message_types(_MESSAGES)
    request_type, response_type = types["GetPodScoresRequest"], types["GetPodScoresResponse"]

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
