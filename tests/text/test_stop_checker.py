"""Stop strings, under every way of splitting the text."""

from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.text.stop_strings import StopStrings

PIECES = st.lists(st.text("ab🙂", max_size=4), max_size=8)
STOPS = st.lists(st.text("ab🙂", min_size=1, max_size=4), max_size=3)


def read_letter_by_letter(text, stops, keep_stop):
    for end in range(len(text) + 1):
        if matches := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(matches, key=len)
            return text[: end if keep_stop else end - len(stop)], stop
    return text, None


@settings(max_examples=500)
@given(PIECES, STOPS, st.booleans())
def test_the_split_changes_nothing(pieces, stops, keep_stop):
    checker, shown = StopStrings(stops, keep_stop=keep_stop), ""
    for piece in pieces:
        shown += checker.push(piece)
        if checker.matched:
            break
    expected = read_letter_by_letter("".join(pieces), stops, keep_stop)
    assert (shown + checker.flush(), checker.matched) == expected


@given(PIECES, STOPS)
def test_only_the_start_of_a_stop_string_is_held_back(pieces, stops):
    checker = StopStrings(stops, keep_stop=False)
    shown = "".join(checker.push(piece, may_stop=False) for piece in pieces)
    held = checker.flush()
    assert shown + held == "".join(pieces)
    assert not held or any(stop.startswith(held) and stop != held for stop in stops)


def test_a_match_that_ended_too_early_does_not_count_later():
    checker = StopStrings(["ab"], keep_stop=False)
    assert checker.push("aba", may_stop=False) + checker.push("bc") == "ab"
    assert checker.matched == "ab"
