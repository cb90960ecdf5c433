"""Terminals for numbers in a range. Bounds may be as large as int64's or a double's."""

import math
from fractions import Fraction

from stoker.text.structured_outputs.json_schema.rules import Rules, any_of, regex
from stoker.text.structured_outputs.json_schema.variants import Numbers

_WHOLE = "(?:0|[1-9][0-9]*)"
_DECIMALS = r"(?:\.[0-9]+)?"
_PLACES = 40  # before the point and after it; a bound is drawn in to fit
_MAX_EXPONENT = 307
_MAX_EXACT = Fraction(10**15)  # llguidance takes bounds as doubles


def number_rule(rules: Rules, variant: Numbers) -> str:
    low, high = variant.low, variant.high
    if variant.step is not None:  # only llguidance's own compiler can divide
        schema = {"type": "integer" if variant.is_integer else "number"}
        bounds = {"multipleOf": variant.step, "minimum": low, "maximum": high}
        clamped = {
            key: float(min(max(value, -_MAX_EXACT), _MAX_EXACT))
            for key, value in bounds.items()
            if value is not None
        }
        return rules.nested(
            json_schema=schema | clamped | {"x-guidance": {"whitespace_flexible": False}}
        )
    if variant.is_fraction:
        return rules.terminal(regex(r"-?(?:0|[1-9][0-9]{0,8})\.[0-9]{0,5}[1-9]"))
    if low is None and high is None:
        ending = "" if variant.is_integer else f"{_DECIMALS}(?:[eE][+-]?[0-9]+)?"
        return rules.terminal(regex(f"-?{_WHOLE}{ending}"))
    options = []
    if high is None or high >= 0:
        options.append(_magnitude(max(low or 0, Fraction(0)), high, variant.is_integer))
    if low is None or low < 0:
        least = max(-(high or 0), Fraction(0))
        options.append(
            f'"-" {_magnitude(least, None if low is None else -low, variant.is_integer)}'
        )
    return rules.terminal(any_of(options))


def _magnitude(low: Fraction | int, high: Fraction | int | None, is_integer: bool) -> str:
    options = [_unsigned(low, high, is_integer)]
    # With an exponent, for each power of ten that lies wholly in the range.
    first, last = -_MAX_EXPONENT, _MAX_EXPONENT
    if low:
        first = max(_decade(low) + (Fraction(10) ** _decade(low) < low), first)
    if high:
        last = min(_decade(high) - 1, last)
    if not is_integer and high != 0 and first <= last:
        exponents = []
        if last >= 0:
            exponents.append(f'"+"? "0"? {_unsigned(max(first, 0), last, True)}')
        if first < 0:
            exponents.append(f'"-" "0"? {_unsigned(max(-last, 1), -first, True)}')
        options.append(f"{regex(f'[1-9]{_DECIMALS}[eE]')} {any_of(exponents)}")
    return any_of(options)


def _decade(value: Fraction | int) -> int:
    """The exponent that a positive number has in scientific notation."""
    guess = len(str(value.numerator)) - len(str(value.denominator))
    return guess - (Fraction(10) ** guess > value)


def _unsigned(low: Fraction | int, high: Fraction | int | None, is_integer: bool) -> str:
    scale, conditions = 10**_PLACES, [regex(_WHOLE + _DECIMALS * (not is_integer))]
    if low:
        conditions.append(regex(_above(math.ceil(low * scale), or_equal=True)))
    if high is not None:
        top = high if low >= scale else min(high, scale)
        conditions.append(f"~{regex(_above(math.floor(top * scale), or_equal=False))}")
    return f"({' & '.join(conditions)})"


def _above(scaled: int, *, or_equal: bool) -> str:
    """Of the well-formed unsigned decimals, matches those above `scaled / 10**_PLACES`."""
    whole, fraction = divmod(scaled, 10**_PLACES)
    digits, decimals = str(whole), f"{fraction:0{_PLACES}}".rstrip("0")
    options = [f"[0-9]{{{len(digits) + 1}}}.*"]
    options += (
        f"{digits[:at]}[{int(digit) + 1}-9][0-9]{{{len(digits) - at - 1}}}.*"
        for at, digit in enumerate(digits)
        if digit != "9"
    )
    options += (
        rf"{digits}\.{decimals[:at]}[{int(digit) + 1}-9].*"
        for at, digit in enumerate(decimals)
        if digit != "9"
    )
    if or_equal:
        options.append(rf"{digits}\.{decimals}.*" if decimals else f"{digits}.*")
    else:
        options.append(rf"{digits}\.{decimals}0*[1-9].*")
    return "|".join(options)
