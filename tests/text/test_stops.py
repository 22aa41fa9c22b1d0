import random
import tracemalloc

import pytest

from cog_llm.text.stops import StopMatcher


def run(pieces, stops):
    matcher = StopMatcher(stops)
    return [matcher.feed(piece) for piece in pieces], matcher.flush(), matcher.matched


def naive(text, stops):
    for end in range(len(text) + 1):
        found = [stop for stop in stops if text[:end].endswith(stop)]
        if found:
            stop = max(found, key=len)
            return text[: end - len(stop)], stop
    return text, None


@pytest.mark.parametrize(
    ("pieces", "stop", "shown", "flushed"),
    [
        (["Fine.", "\n", "User", ":"], "\nUser:", ["Fine.", "", "", ""], ""),
        (["say", ' "', "hi", '",', " then"], 'hi"', ["say", ' "', "", "", ""], ""),
        (["Say", " the", " END", " now"], "END", ["Say", " the", " ", ""], ""),
        (["one", ", two"], ",", ["one", ""], ""),
        (["a", " <"], "<end>", ["a", " "], "<"),
        (["Plain", " prose"], "x" * 40, ["Plain", " prose"], ""),
        (["aa", "ab", "c"], "aab", ["", "a", ""], ""),
    ],
)
def test_only_text_before_a_stop_is_shown_and_as_soon_as_it_is_safe(pieces, stop, shown, flushed):
    assert run(pieces, [stop])[:2] == (shown, flushed)


def test_the_stop_that_is_complete_first_wins():
    assert run(["abcd"], ["abcd", "bc"]) == (["a"], "", "bc")


def test_of_stops_that_end_together_the_longest_wins():
    assert run(["xabc"], ["bc", "abc", "c"]) == (["x"], "", "abc")


def test_an_empty_stop_matches_nothing():
    assert run(["abc"], [""]) == (["abc"], "", None)


def test_any_chunking_and_order_agree_with_a_naive_search():
    rng = random.Random(1)
    for _ in range(5000):
        text = "".join(rng.choices("ab.🦜", k=rng.randrange(25)))
        stops = [
            "".join(rng.choices("ab.🦜", k=rng.randint(1, 5))) for _ in range(rng.randint(1, 4))
        ]
        matcher = StopMatcher(stops)
        shown = ""
        fed = 0
        while fed < len(text):
            piece = text[fed : fed + rng.randint(0, 4)]
            shown = shown + matcher.feed(piece)
            fed = fed + len(piece)
            if matcher.matched is None:
                could_begin = (
                    n for n in range(fed + 1) if any(s.startswith(text[n:fed]) for s in stops)
                )
                assert shown == text[: next(could_begin)]
        assert (shown + matcher.flush(), matcher.matched) == naive(text, stops)


def test_prepared_stops_share_their_text_instead_of_spelling_it_out():
    stops = [f"{n:04}" * 250 for n in range(256)]
    tracemalloc.start()
    matcher = StopMatcher(stops)
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size < sum(map(len, stops))
    assert (matcher.feed(f"a{stops[7]}"), matcher.matched) == ("a", stops[7])
