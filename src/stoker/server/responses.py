"""Moved to `stoker.server.http_responses`."""

from stoker.server.http_responses import json_response, route_headers

__all__ = ["json_response", "route_headers"]
