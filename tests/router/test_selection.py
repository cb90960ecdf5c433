"""A worker's models change while the router tokenises a request."""

import asyncio

import pytest

from stoker.router.selection import GenerationSelector


@pytest.mark.parametrize(("after", "expected"), [(["loaded"], "loaded"), ([], None)])
def test_a_model_that_is_loaded_meanwhile_is_still_found(after, expected):
    served = ["unloaded"]

    class Selector(GenerationSelector):
        async def _select(self, request, shortlist, is_loaded):
            if not is_loaded:  # tokenising takes time
                served[:] = after
            wanted = "loaded" if is_loaded else "unloaded"
            return wanted if wanted in served else None

    assert asyncio.run(Selector(served.copy, None).select(None, None)) == expected
