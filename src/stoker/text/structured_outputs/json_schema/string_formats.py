"""The values of `format` that are enforced, as patterns. Any other is only an annotation."""

_HEX = "[0-9a-fA-F]"
_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_DATE = (
    r"(([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])-"
    r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    rf"|{_LEAP_YEAR}-02-29)"
)
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d+)?([zZ]|[+-]{_CLOCK})"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(least: int, most: int) -> str:
    groups = f"({_GROUP}(:{_GROUP}){{{max(least - 1, 0)},{most - 1}}}){'?' * (not least)}"
    return groups if most else ""


def _uuid(version: str, variant: str = "[89abAB]") -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_SHORTENED = "|".join(f"{_groups(count, count)}::{_groups(0, 7 - count)}" for count in range(8))
_IPV6 = f"({_groups(8, 8)}|{_SHORTENED}|::([fF]{{4}}:)?{_IPV4})"
_IPV4_BLOCK, _IPV6_BLOCK = rf"{_IPV4}/([12]?\d|3[0-2])", rf"{_IPV6}/([1-9]?\d|1[01]\d|12[0-8])"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"


def _uri(*, is_reference: bool = False, letters: str = "") -> str:
    def one(more: str) -> str:
        return rf"([\w.~!$&'()*+,;={letters}{more}-]|%{_HEX}{{2}})"

    authority = rf"//({one(':')}*@)?(\[{_IPV6}\]|{one('')}*)(:\d*)?(/{one(':@/')}*)?"
    start = f"[a-zA-Z][a-zA-Z0-9+.-]*:({authority}|/?({one(':@')}{one(':@/')}*)?)"
    if is_reference:
        start += f"|{authority}|/({one(':@')}{one(':@/')}*)?|({one('@')}+(/{one(':@/')}*)?)?"
    return rf"({start})(\?{one(':@/?')}*)?(#{one(':@/?')}*)?"


_INTERNATIONAL = r"\u00a0-\ud7ff"
_BODIES = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS}|\d+W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@({_HOST}|\[{_IPV4}\])",
    "hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": _uuid(_HEX, _HEX),
    "uri": _uri(),
    "uri-reference": _uri(is_reference=True),
    "iri": _uri(letters=_INTERNATIONAL),
    "iri-reference": _uri(is_reference=True, letters=_INTERNATIONAL),
    "json-pointer": "(/([^~]|~[01])*)?",
    # Not in the standard, but pydantic or zod writes them, and checks them.
    **{f"uuid{version}": _uuid(version) for version in "1345678"},
    "url": _uri(letters=_INTERNATIONAL),
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    **dict.fromkeys(("ipv4network", "ipv4interface"), _IPV4_BLOCK),
    **dict.fromkeys(("ipv6network", "ipv6interface"), _IPV6_BLOCK),
    **dict.fromkeys(("ipvanynetwork", "ipvanyinterface"), f"{_IPV4_BLOCK}|{_IPV6_BLOCK}"),
    "base64": "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?",
    "fraction": r"-?\d+(/[1-9]\d*|\.\d+)?",
}
FORMATS = {name: f"^({body})$" for name, body in _BODIES.items()}
