"""Calls that one model makes to another: how deep they go, and whether they could ever run.

A deadlock in which each wait is certain is refused when it forms. Whether anything waits for a
model's own thread or task cannot be known, so one through those is broken once it has lasted.
"""

import math
import time
from collections.abc import Callable, Iterable
from functools import cache, partial
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

from stoker.protocol.errors import StokerError

if TYPE_CHECKING:
    from stoker.tensor.call import Call, Runner

MAX_DEPTH = 32  # calls within calls, where an ensemble's step counts as one

Instances = frozenset["Runner"]
Calls = dict["Call", Instances]  # each with the instances that could run it
_Waits = dict["Runner", set[Instances]]  # an instance needs one member of each of its sets


class Hold:
    """Keeps an instance from running a batch until a call of its own has been answered."""

    def __init__(self) -> None:
        self.since = time.monotonic()
        self.calls: Calls = {}  # that call, and the ones that it surely waits for


class Caller(NamedTuple):
    """What waits for a request that comes from a model and not from a client."""

    depth: int = 0
    holds: frozenset[Hold] = frozenset()
    outgoing: Calls | None = None  # of the Python instance that calls, perhaps through ensembles
    parents: frozenset["Call"] = (
        frozenset()
    )  # that instance's; none for a thread or task of its own


def caller_within(parents: Iterable["Call"], is_for_all: bool = True) -> Caller:
    """The caller of a request that is made for all of `parents`, or perhaps for one of them."""
    callers = [_waiting_for(call) for call in parents]
    if not callers:
        return Caller(1)
    depths, holds, outgoing, origins = zip(*callers, strict=True)
    if is_for_all:
        return Caller(max(depths) + 1, frozenset.union(*holds), outgoing[0], origins[0])
    return Caller(min(depths) + 1)


def admit_nested(call: "Call", caller: Caller, instances: Instances) -> None:
    """Records who waits for the call. Raises StokerError if it is too deep or would never run."""
    name = call.request.model
    if caller.depth > MAX_DEPTH:
        raise StokerError(f"the call to {name!r} is more than {MAX_DEPTH} calls deep")
    for hold in caller.holds:
        hold.calls[call] = instances
    if caller.outgoing is not None:
        caller.outgoing[call] = instances
    if instances <= _stuck(_waits(instances, _surely_awaited)):
        raise StokerError(
            f"the call to {name!r} would deadlock: each instance that could run it waits for a "
            "call that cannot run either; raise the count in its instance_group"
        )


def release_nested(call: "Call", caller: Caller) -> None:
    for hold in caller.holds:
        hold.calls.pop(call, None)
    if caller.outgoing is not None:
        caller.outgoing.pop(call, None)


def break_deadlock(instance: "Runner", seconds: float) -> None:
    """Fails the calls by which the instance may be waiting for itself, for `seconds` or more."""
    awaited_by: Callable[[Any], Calls] = cache(
        partial(_perhaps_awaited, since=time.monotonic() - seconds)
    )
    stuck, awaited = _stuck(_waits([instance], awaited_by)), awaited_by(instance)
    # A call that only queues behind a deadlock runs once that is broken.
    in_cycle = {
        able
        for able in set(awaited.values())
        if able <= stuck and instance in _waits(able, awaited_by)
    }
    for call, able in awaited.items():
        if able in in_cycle:
            message = (
                f"the call to {call.request.model!r} seems to be in a deadlock: it has waited for "
                f"{seconds:g} s (--stuck-timeout), and each instance that could run it has a call "
                "that cannot run either; raise the count in its instance_group"
            )
            call.finish(StokerError(message))


def _waiting_for(call: "Call") -> Caller:
    caller = call.caller or Caller()
    return Caller(caller.depth) if call.is_finished else caller


def _surely_awaited(instance: "Runner") -> Calls:
    return {
        call: able
        for hold in instance.holds
        for call, able in hold.calls.items()
        if call.started_at is None and not call.is_finished
    }


def _perhaps_awaited(instance: "Runner", since: float) -> Calls:
    """If it has been blocked `since` then, the calls as old that it leads to and cannot begin."""
    awaited: Calls = {}
    if min(instance.busy_since, _held_since(instance)) > since:
        return awaited
    reached: set[Call] = set()
    unvisited = [instance.outgoing]
    while unvisited:
        for call, able in unvisited.pop().items():
            if call.is_finished or call.arrived_at > since:
                continue
            if call.started_at is None:
                awaited[call] = able
            elif (runner := call.runner) is None:
                continue
            elif call.started_at > _held_since(runner):  # it waits for a blocked event loop
                awaited[call] = frozenset([runner])
            elif call not in reached:
                reached.add(call)
                unvisited.append(_perhaps_needed_by(call, runner))
    return awaited


def _perhaps_needed_by(started: "Call", runner: "Runner") -> Calls:
    """The runner's calls, less those that are known to be for other requests and block nothing."""
    return {
        call: able
        for call, able in runner.outgoing.items()
        if (by := call.caller or Caller())
        and (not by.parents or started in by.parents or not by.holds.isdisjoint(runner.holds))
    }


def _held_since(instance: "Runner") -> float:
    return next((hold.since for hold in instance.holds), math.inf)


def _waits(instances: Iterable["Runner"], awaited_by: Callable[["Runner"], Calls]) -> _Waits:
    """Of these instances, and of all that they wait for in turn."""
    waits: _Waits = {}
    unvisited = list(instances)
    while unvisited:
        if (instance := unvisited.pop()) not in waits:
            waits[instance] = set(awaited_by(instance).values())
            unvisited += chain.from_iterable(waits[instance])
    return waits


def _stuck(waits: _Waits) -> set["Runner"]:
    """The instances that will wait forever."""
    stuck = set(waits)
    while free := {each for each in stuck if not any(able <= stuck for able in waits[each])}:
        stuck -= free
    return stuck
