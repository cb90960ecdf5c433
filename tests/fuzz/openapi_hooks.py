"""Hooks for Schemathesis, which note each status and lead requests past the first checks.

The spec cannot name the served models, or describe a message. So two bodies in three are replaced
by a valid one, in which a generated field is set, or a generated value is put at some depth.
"""

import copy
import os
import random
from pathlib import Path

import schemathesis
from support.valid_bodies import VALID, places

_random = random.Random()  # not the global one, which Hypothesis seeds anew for each example
_statuses = Path(os.environ["FUZZ_STATUSES"]).open("a", buffering=1)  # noqa: SIM115


@schemathesis.hook
def before_call(context, case, kwargs):
    generated, way = case.body, _random.randrange(3)
    if not way or case.path not in VALID or not (isinstance(generated, dict) and generated):
        return
    body = copy.deepcopy({"model": "tiny"} | VALID[case.path])
    if way == 1:
        key = _random.choice(list(generated))
        body[key] = generated[key]
    else:
        target, key = _random.choice(list(places(body)))
        source, own_key = _random.choice(list(places(generated)))
        target[key] = source[own_key]
    case.body = body


@schemathesis.hook
def after_call(context, case, response):
    _statuses.write(f"{response.status_code} {case.path}\n")
