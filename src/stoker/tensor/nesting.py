"""Calls that one model makes to another: how deep they go, and whether they could ever run."""

from collections.abc import Iterable
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

from stoker.protocol.errors import StokerError

if TYPE_CHECKING:
    from stoker.tensor.call import Call, Runner

MAX_DEPTH = 32  # calls within calls, where an ensemble's step counts as one

Instances = frozenset["Runner"]


class Hold:
    """Keeps an instance from taking a batch until a call of its own has been answered."""

    def __init__(self) -> None:
        # That call and the ones that it leads to, each with the instances that could run it.
        self.calls: dict[Call, Instances] = {}


class Caller(NamedTuple):
    """What waits for a request that comes from a model and not from a client."""

    depth: int = 0
    holds: frozenset[Hold] = frozenset()  # all that may wait for it
    # Those that surely do. Whether anything waits for a model's own thread cannot be known.
    sure_holds: frozenset[Hold] = frozenset()


def caller_within(parents: Iterable["Call"], is_for_all: bool = True) -> Caller:
    """The caller of a request that is made for all of `parents`, or perhaps for one of them."""
    callers = [_waiting_for(call) for call in parents]
    if not callers:
        return Caller(1)
    depths, holds, sure_holds = zip(*callers, strict=True)
    if is_for_all:
        return Caller(max(depths) + 1, frozenset.union(*holds), frozenset.union(*sure_holds))
    return Caller(min(depths) + 1, frozenset.intersection(*holds))


def admit_nested(call: "Call", caller: Caller, instances: Instances) -> None:
    """Records who waits for the call. Raises StokerError if it is too deep or would never run."""
    name = call.request.model
    if caller.depth > MAX_DEPTH:
        raise StokerError(f"the call to {name!r} is more than {MAX_DEPTH} calls deep")
    for hold in caller.holds:
        hold.calls[call] = instances
    if instances <= _stuck(instances, is_sure=True):
        raise StokerError(
            f"the call to {name!r} would deadlock: each instance that could run it waits for a "
            "call that cannot run either; raise the count in its instance_group"
        )


def may_be_deadlocked(instances: Instances) -> bool:
    """Whether they would wait forever, if each model waits for the calls of its own threads."""
    return instances <= _stuck(instances, is_sure=False)


def release_nested(call: "Call", caller: Caller) -> None:
    for hold in caller.holds:
        hold.calls.pop(call, None)


def _waiting_for(call: "Call") -> Caller:
    caller = call.caller or Caller()
    return Caller(caller.depth) if call.is_finished else caller


def _stuck(instances: Instances, is_sure: bool) -> set["Runner"]:
    """Of these instances and those that they wait for, the ones that will wait forever."""
    waits: dict[Runner, set[Instances]] = {}
    unvisited = list(instances)
    while unvisited:
        if (instance := unvisited.pop()) not in waits:
            waits[instance] = {
                able
                for hold in instance.holds
                for call, able in hold.calls.items()
                if call.started_at is None and not call.is_finished
                if not is_sure or (call.caller is not None and hold in call.caller.sure_holds)
            }
            unvisited += chain.from_iterable(waits[instance])
    stuck = set(waits)
    while free := {each for each in stuck if not any(able <= stuck for able in waits[each])}:
        stuck -= free
    return stuck
