"""A loopback file server with ranges, and faults on request."""

import contextlib
import hashlib
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FileServer:
    """Serves `files`, a dict from path to bytes or to (status, headers, body).

    A header of None is left out.
    """

    def __init__(self, files=None):
        self.files = files or {}
        self.ranges = True
        self.budget = None  # bytes it will send before it cuts every reply short
        self.cut_once_at = None  # an offset that it fails to pass the first time
        self.stall_once_at = None  # an offset at which one reply goes silent until `release`
        self.hold_from = None  # an offset past which all are silent until then
        self.held_path = ""  # what the path of such a reply ends in
        self.release = threading.Event()
        self.statuses = []  # answers to give first
        self.requests = []
        self.sent = 0
        self._lock = threading.Lock()
        self._tags = {}

    def __enter__(self):
        owner = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                with contextlib.suppress(ConnectionError):
                    owner._answer(self)

            do_HEAD = do_GET

            def log_message(self, *arguments):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 64  # past its default of 5, a connection waits a second

        self._server = Server(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.release.set()
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, handler):
        self.requests.append(handler.path)
        entry = self.files.get(handler.path.partition("?")[0], (404, {}, b"<html>no</html>"))
        if self.statuses:
            entry = (self.statuses.pop(0), {}, b"<html>later</html>")
        status, headers, body = entry if isinstance(entry, tuple) else (200, {}, entry)
        if id(body) not in self._tags:
            self._tags[id(body)] = (body, f'"{hashlib.sha1(body).hexdigest()}"')
        headers = {"ETag": self._tags[id(body)][1]} | headers
        start = 0
        end = len(body)
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", handler.headers.get("Range", ""))
        if asked and self.ranges and status == 200:
            status = 206
            start = int(asked[1])
            end = min(int(asked[2] or end) + 1, end)
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(body)}"
        handler.send_response(status)
        for name, value in (headers | {"Content-Length": end - start}).items():
            if value is not None:
                handler.send_header(name, str(value))
        handler.end_headers()
        if handler.command == "GET":
            end = self._allowed_end(start, end, asked)
            pause = self._pause_in(start, end, handler.path)
            if pause is not None:
                self._write(handler, memoryview(body)[start:pause])
                self.release.wait()
                start = pause
            self._write(handler, memoryview(body)[start:end])

    def _write(self, handler, data):
        handler.wfile.write(data)

    def _pause_in(self, start, end, path):
        with self._lock:
            stall = self.stall_once_at
            if stall is not None and start <= stall < end:
                self.stall_once_at = None
                return stall
        is_held = self.hold_from is not None and path.endswith(self.held_path)
        return max(start, self.hold_from) if is_held and end > self.hold_from else None

    def _allowed_end(self, start, end, asked):
        if asked and asked[0] == "bytes=0-511":  # only a look at the file's start
            return end
        with self._lock:
            if self.cut_once_at is not None and start <= self.cut_once_at < end:
                end = self.cut_once_at
                self.cut_once_at = None
            if self.budget is not None:
                end = min(end, start + self.budget)
                self.budget -= end - start
            self.sent += end - start
        return end
