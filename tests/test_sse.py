"""The edges of server-sent events, wherever the reads fall."""

import itertools

import pytest

from cog_llm.system.sse import EventDecoder


@pytest.mark.parametrize(
    ("stream", "expected"),
    [
        (b"\xef\xbb\xbfdata: a\n\ndata: b\n\n", ["a", "b"]),
        (b"data: a\n\n\xef\xbb\xbfdata: b\n\n", ["a"]),  # only a stream's start may have the mark
        (b"data: a\r\ndata: b\r\n\r\n", ["a\nb"]),
    ],
)
def test_no_event_is_lost_or_split_even_by_an_empty_read(stream, expected):
    for first, second in itertools.combinations_with_replacement(range(len(stream) + 1), 2):
        decoder, reads = EventDecoder(), (stream[:first], stream[first:second], stream[second:])
        assert [event.data for read in reads for event in decoder.feed(read)] == expected
        decoder.finish()
