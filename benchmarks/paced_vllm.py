"""A stand-in that streams vLLM's chunks at a GPU's pace, and a client that costs next to nothing.

Both speak raw HTTP, so that together they fit on one core and leave the other to what is measured.
"""

import asyncio
import contextlib
import itertools
import json
import random
import re
import time
from functools import partial

from cog_llm.system.net import LOOPBACK

WORDS = "the tide rose over a quiet harbour while seven boats came home at dusk and light".split()  # noqa: SIM905
CHAT = "/v1/chat/completions"

_IDS = random.Random(0).choices(range(5000, 40000), k=4096)
_STREAM = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)
_LENGTH = re.compile(rb"content-length: (\d+)", re.I)


def _frame(text):
    data = f"data: {text}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(data), data)


def _chunk(ids, reason=None, prompt=None):
    choice = {"index": 0, "text": " word" * len(ids), "logprobs": None, "finish_reason": reason}
    choice |= {"stop_reason": None, "prompt_token_ids": prompt, "token_ids": ids}
    head = {"id": "cmpl-9d2f7c1ab4e6035f", "object": "text_completion", "created": 1798000000}
    return _frame(json.dumps(head | {"model": "m", "choices": [choice]}, separators=(",", ":")))


class PacedVllm:
    """A stream's first token comes at once. At each step, every stream gets its next chunk."""

    def __init__(self):
        self._streams = {}
        self.pace(60, 1)

    def pace(self, tokens_per_second, size):
        self._pause = size / tokens_per_second
        self._size = size
        self._chunks = [_chunk(_IDS[n : n + size]) for n in range(0, len(_IDS), size)]

    async def __aenter__(self):
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(lambda: _Caller(self), LOOPBACK, 0, backlog=4096)
        self.port = self._server.sockets[0].getsockname()[1]
        self._stepping = asyncio.create_task(self._step())
        return self

    async def __aexit__(self, *exception):
        self._stepping.cancel()
        self._server.close()

    def answer(self, transport, head, body):
        if head.startswith(b"GET"):
            page = b'{"data": [{"id": "m", "max_model_len": 8192}]}'
            return transport.write(
                b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(page), page)
            )
        asked = json.loads(body)
        transport.write(_STREAM + _chunk(_IDS[:1], prompt=asked.get("prompt", _IDS[:128])))
        whole, rest = divmod(max(asked["max_tokens"] - 2, 0), self._size)
        last = _chunk(_IDS[: rest + 1], "length") + _frame("[DONE]") + b"0\r\n\r\n"
        middle = itertools.islice(itertools.cycle(self._chunks), whole)
        self._streams[transport] = itertools.chain(middle, [last])
        return None

    async def _step(self):
        due = time.monotonic()
        while True:
            due = max(due + self._pause, time.monotonic())
            await asyncio.sleep(due - time.monotonic())
            for transport, chunks in list(self._streams.items()):
                if transport.is_closing() or not (chunk := next(chunks, None)):
                    del self._streams[transport]
                else:
                    transport.write(chunk)


class _Caller(asyncio.Protocol):
    def __init__(self, server):
        self._server = server
        self._data = b""

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        self._data += data
        head, found, body = self._data.partition(b"\r\n\r\n")
        if found and len(body) >= int((_LENGTH.search(head) or [0, 0])[1]):
            self._data = b""
            self._server.answer(self._transport, head, body)


class _Reader(asyncio.Protocol):
    def __init__(self, request):
        self.request = request
        self.first = None
        self.tail = b""
        self.done = asyncio.get_running_loop().create_future()

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        # Cog refuses a request, though it has room, if another takes a slot at the same moment.
        if not self.tail and data.startswith(b"HTTP/1.1 409"):
            self._transport.write(self.request)
            return
        if self.first is None and re.search(rb'"(content|text|chunk)": ?"[^"]', data):
            self.first = time.perf_counter()
        if not self.tail and not data.startswith(b"HTTP/1.1 200"):
            self.done.set_exception(RuntimeError(f"the request was refused: {data[:600]}"))
        self.tail = self.tail[-2000:] + data
        if self.tail.endswith(b"\r\n0\r\n\r\n"):
            self.done.set_result(None)

    def connection_lost(self, error):
        if not self.done.done():
            self.done.set_exception(RuntimeError(f"the stream was cut: {self.tail[-300:]}"))


async def burst(port, path, bodies, key=None):
    """Sends them all at once, over open connections. Returns each one's time to its first token."""
    loop = asyncio.get_running_loop()
    sent = []
    head = f"POST {path} HTTP/1.1\r\nhost: {LOOPBACK}\r\ncontent-type: application/json\r\n"
    head += f"authorization: Bearer {key}\r\n" if key else ""
    head += "accept: text/event-stream\r\ncontent-length: %d\r\n\r\n"
    requests = [
        head.encode() % len(data) + data for data in (json.dumps(b).encode() for b in bodies)
    ]
    with contextlib.ExitStack() as stack:
        links = [
            await loop.create_connection(partial(_Reader, r), LOOPBACK, port) for r in requests
        ]
        await asyncio.sleep(0.1)
        for transport, reader in links:
            stack.callback(transport.close)
            sent.append(time.perf_counter())
            transport.write(reader.request)
        await asyncio.gather(*(reader.done for _, reader in links))
    assert all(b'"length"' in reader.tail for _, reader in links), links[0][1].tail
    return [reader.first - start for (_, reader), start in zip(links, sent, strict=True)]
