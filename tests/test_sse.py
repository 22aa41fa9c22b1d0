"""The edges of server-sent events, wherever the reads fall."""

import itertools
import random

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
        decoder = EventDecoder()
        reads = (stream[:first], stream[first:second], stream[second:])
        assert [event.data for read in reads for event in decoder.feed(read)] == expected
        decoder.finish()


def test_events_are_the_same_whole_and_byte_by_byte():
    rng = random.Random(0)
    pieces = [
        b"data: ",
        b"data: x\n\n",
        b"\n",
        b"\n\n",
        b"\r\n",
        b"event: e\n",
        b"id: 1\n",
        b": c",
        b"y",
    ]
    for _ in range(3000):
        reads = [b"".join(rng.choices(pieces, k=rng.randint(1, 4))) for _ in range(3)]
        whole = EventDecoder()
        quick = EventDecoder()
        slow = EventDecoder()
        expected = [e for byte in b"".join(reads) for e in slow.feed(bytes([byte]))]
        assert [e for read in reads for e in whole.feed(read)] == expected
        assert [text for read in reads for text in quick.feed_data(read)] == [
            e.data for e in expected
        ]
