"""An HTTP server that speaks Triton's protocol from a script, for faults a real one cannot show."""

import asyncio
import contextlib
import json

INPUTS = [
    *("input_ids", "input_lengths", "request_output_len", "streaming", "end_id", "pad_id"),
    *("stop_words_list", "temperature", "runtime_top_k", "runtime_top_p", "len_penalty"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "min_tokens", "seed"),
    *("exclude_input_in_output", "return_log_probs"),
]
CUT = object()  # drop the connection without ending the body
HANG = object()  # send nothing more until the client leaves


def event(content):
    return f"data: {json.dumps(content)}\n\n".encode()


def tokens(*ids):
    return [event({"output_ids": token_id}) for token_id in ids]


class LoopbackServer:
    """Runs `answer` for each connection. An exception there is raised when the server closes."""

    async def __aenter__(self):
        self._failures = []
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=1024)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *exception):
        self._server.close()
        if self._failures:
            raise self._failures[0]

    async def _serve(self, reader, writer):
        with contextlib.closing(writer):
            try:
                head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
                await self.answer(head, reader, writer)
            except (OSError, EOFError):
                pass  # the client has left
            except Exception as error:  # noqa: BLE001
                self._failures.append(error)


async def read_json(head, reader):
    length = int(head.partition("content-length:")[2].split()[0])
    return json.loads(await reader.readexactly(length))


class ScriptedTriton(LoopbackServer):
    """Set `script` to the chunks of the next replies, or to a function of the request's body."""

    def __init__(self, inputs=INPUTS, parameters=None):
        self.status = 200
        self.script = lambda body: tokens(*[300] * body["request_output_len"])
        self.requests = []
        self.open_streams = 0
        self.inputs = inputs
        values = {name: {"string_value": value} for name, value in (parameters or {}).items()}
        self._pages = {
            "/v2": {"name": "triton", "version": "2.51.0"},
            "/v2/health/ready": {},
            "/v2/models/tensorrt_llm": {"inputs": [{"name": name} for name in inputs]},
            "/v2/models/tensorrt_llm/config": {"parameters": values},
        }

    async def answer(self, head, reader, writer):
        method, path = head.split()[:2]
        if method == "get":
            status = 200 if path in self._pages else 404
            page = json.dumps(self._pages.get(path, {})).encode()
            writer.write(
                b"HTTP/1.1 %d X\r\ncontent-length: %d\r\n\r\n%s" % (status, len(page), page)
            )
            return
        body = await read_json(head, reader)
        # Triton would take an unknown key for a parameter, and ignore it.
        unknown = body.keys() - set(self.inputs)
        assert not unknown, f"Triton would ignore {unknown}"
        assert body["input_lengths"] == len(body["input_ids"])
        self.requests.append(body)
        self.open_streams += 1
        try:
            await self._reply(reader, writer, body)
        finally:
            self.open_streams -= 1

    async def _reply(self, reader, writer, body):
        writer.write(
            b"HTTP/1.1 %d X\r\ncontent-type: text/event-stream; charset=utf-8\r\n"
            b"transfer-encoding: chunked\r\n\r\n" % self.status
        )
        for chunk in self.script(body) if callable(self.script) else self.script:
            if chunk is HANG:
                await reader.read()
            if chunk is CUT or chunk is HANG:
                return
            if isinstance(chunk, asyncio.Event | float):
                await (asyncio.sleep(chunk) if isinstance(chunk, float) else chunk.wait())
                continue
            writer.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
            await writer.drain()
            await asyncio.sleep(0)
        writer.write(b"0\r\n\r\n")
