"""Every failure, in the shape of OpenAI's errors, Anthropic's, Ollama's or KServe's."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from stoker.protocol.errors import LoadError, RequestError, StokerError, http_status
from stoker.server.http_responses import json_response
from stoker.server.middleware.request_log import note_refusal
from stoker.server.validation import join_errors, validation_errors

_MAX_MESSAGE_LENGTH = 1800  # messages quote the request, which may be huge
_RETRY_SECONDS = {429: "1", 503: "5"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def describe_error(error: Exception) -> tuple[int, dict[str, Any]]:
    """The HTTP status and OpenAI's body. All errors pass here, so it notes them for the log."""
    param = code = None
    match error:
        case RequestError():
            status, message, param, code = http_status(error), str(error), error.param, error.code
        case RequestValidationError():
            return describe_error(join_errors(validation_errors(error.errors(), depth=1)))
        case HTTPException():
            status, message = error.status_code, error.detail
            code = "invalid_api_key" if status == 401 else None
        case LoadError():
            status, message, code = 500, str(error), error.code
        case StokerError():
            status, message = http_status(error), str(error)
        case _:
            status, message = 500, "internal error; the server's log has the cause"
    note_refusal(error, status, param)
    if len(message) > _MAX_MESSAGE_LENGTH:
        half = _MAX_MESSAGE_LENGTH // 2
        message = f"{message[:half]}...{message[-half:]}"
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def is_kserve_path(path: str) -> bool:
    """Cohere's /v2/rerank shares KServe's prefix by chance."""
    return path == "/v2" or (path.startswith("/v2/") and path != "/v2/rerank")


def status_and_message(error: Exception) -> tuple[int, str]:
    status, body = describe_error(error)
    return status, body["error"]["message"]


def describe_for_anthropic(error: Exception) -> tuple[int, dict[str, Any]]:
    status, message = status_and_message(error)
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return status, {"type": "error", "error": {"type": kind, "message": message}}


def describe_for_kserve(error: Exception) -> tuple[int, dict[str, Any]]:
    status, message = status_and_message(error)
    return status, {"error": message}


def describe_for_ollama(error: Exception) -> tuple[int, dict[str, Any]]:
    status, message = status_and_message(error)
    if status == 404:  # some clients look for these words
        message = message.replace("does not exist", "was not found", 1)
    # A worker gives its advice in vLLM's terms, in which a router speaks to it.
    return status, {"error": message.replace("truncate_prompt_tokens to -1", "truncate to true")}


def error_response(error: Exception, path: str) -> Response:
    """The error in the shape that the clients of `path` read."""
    describe = describe_for_anthropic if path.startswith("/v1/messages") else describe_error
    describe = describe_for_ollama if path.startswith("/api/") else describe
    describe = describe_for_kserve if is_kserve_path(path) else describe
    status, body = describe(error)
    headers: Mapping[str, str] | None = getattr(error, "headers", None)
    return json_response(body, status, retry_headers(status) or headers)


def retry_headers(status: int) -> dict[str, str]:
    return {"Retry-After": _RETRY_SECONDS[status]} if status in _RETRY_SECONDS else {}


def add_error_handlers(app: FastAPI) -> None:
    async def handler(request: Request, error: Exception) -> Response:
        path = request.scope["path"]
        if isinstance(error, HTTPException) and error.status_code in (404, 405):
            error.detail = f"there is no route {request.method} {path}"
        # KServe's paths come this far only on a server that does not speak it.
        return error_response(error, "" if is_kserve_path(path) else path)

    for kind in (StokerError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, handler)
