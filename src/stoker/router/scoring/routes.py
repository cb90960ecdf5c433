"""The HTTP routes for pod scores."""

from fastapi import APIRouter
from starlette.responses import Response

from stoker.protocol.errors import RequestError
from stoker.router.router import Router
from stoker.router.scoring.schemas import ChatScoreBody, CompletionScoreBody
from stoker.server.http_responses import json_response
from stoker.server.json_routes import json_router, process_body


def scoring_routes(scorer: Router, trust_request_chat_template: bool) -> APIRouter:
    router = json_router()

    @router.post("/score_completions")
    async def score_completions(body: CompletionScoreBody) -> Response:
        """Cached blocks of the prompt, for each pod; null if it is shorter than a block."""
        scores = await scorer.score(await process_body(body.to_request))
        return json_response(scores.by_pod)

    @router.post("/score_chat_completions")
    async def score_chat_completions(body: ChatScoreBody) -> Response:
        """The same for a conversation, with the text that it is rendered to."""
        if body.chat_template and not trust_request_chat_template:
            raise RequestError(
                "a request may carry a chat template only with --trust-request-chat-template",
                "chat_template",
            )
        scores = await scorer.score(await process_body(body.to_request))
        return json_response({"podScores": scores.by_pod, "templated_messages": scores.rendered})

    return router
