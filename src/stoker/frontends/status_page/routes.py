from collections.abc import Mapping

from fastapi import APIRouter
from starlette.responses import Response


def status_page_routes() -> APIRouter:
    return APIRouter()


def sign_in_response(headers: Mapping[str, str]) -> Response:
    return Response(status_code=401, headers=headers)
