"""Serves the page as one document, since a browser cannot add an API key to a script's request."""

from base64 import b64encode
from collections.abc import Mapping
from functools import cache
from hashlib import sha256
from importlib.resources import files
from string import Template

from fastapi import APIRouter
from starlette.responses import HTMLResponse, Response

_LIBRARIES = ("vendor/markdown-it.umd.min.js", "vendor/highlight.min.js")
_SCRIPTS = (  # joined into one module
    *("dom.js", "api.js", "readings.js", "figures.js", "status.js"),
    *("markdown.js", "transcript.js", "picker.js", "settings.js", "draft.js", "chat.js", "main.js"),
)
_STYLES = ("page.css", "chat.css")


def status_page_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @router.api_route("/", methods=["GET", "HEAD"])
    async def status_page() -> Response:
        """Serves the status page, with live figures and a chat box."""
        document, headers = _document("status.html")
        return HTMLResponse(document, headers=headers)

    return router


def sign_in_response(headers: Mapping[str, str]) -> Response:
    """A form that asks for the API key, and fetches the page with it."""
    document, own_headers = _document("sign_in.html")
    return HTMLResponse(document, 401, {**own_headers, **headers})


@cache
def _document(body_file: str) -> tuple[str, Mapping[str, str]]:
    """A page and its headers. All pages have the same script, so one can load another's body."""
    style, script = "\n".join(map(_read, _STYLES)), "\n".join(map(_read, _SCRIPTS))
    libraries = "\n;\n".join(map(_read, _LIBRARIES))
    frame = Template(_read("frame.html"))
    policy = (
        "default-src 'none'",
        f"style-src {_hash_source(style)}",
        f"script-src {_hash_source(libraries)} {_hash_source(script)}",
        "connect-src 'self'",
        "img-src data:",  # the icon, and the images that the user attaches
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        "require-trusted-types-for 'script'",  # no string can become markup
    )
    body = _read(body_file)
    return frame.substitute(style=style, libraries=libraries, script=script, body=body), {
        "Content-Security-Policy": "; ".join(policy),
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
        "X-DNS-Prefetch-Control": "off",  # or a link in an answer is looked up without a click
        "Cache-Control": "no-store",
    }


def _read(name: str) -> str:
    return (files("stoker.server.status_page") / name).read_text(encoding="utf-8")


def _hash_source(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"
