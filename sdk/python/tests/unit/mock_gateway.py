"""An HTTP server on loopback that gives the answers a test has queued, faults included."""

import json
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from coppice import ApiError

ID = "sb0123456789abcdefgh"
OTHER_ID = "sb1111111111111111aa"
COMMAND = {"id": "cm1", "state": "running"}
PATIENCE_S = 60


@dataclass
class Request:
    line: str
    headers: Message
    body: bytes
    client_port: int

    def json(self) -> Any:
        return json.loads(self.body)


Answer = Callable[["Handler"], None]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: "MockGateway"

    def serve(self) -> None:
        line = f"{self.command} {self.path}"
        self.received = Request(line, self.headers, self._read_body(), self.client_address[1])
        self.server.requests.append(self.received)
        try:
            answer = self.server.answers.popleft()
        except IndexError:
            answer = self.server.fallback
        answer(self)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = serve

    def _read_body(self) -> bytes:
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunk = self.rfile.read(size + 2)[:-2]
            if self.server.keeps_bodies:
                chunks.append(chunk)
        self.rfile.readline()
        return b"".join(chunks)

    def begin(self, status: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def chunk(self, data: bytes) -> None:
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def log_message(self, *arguments: Any) -> None:
        pass


class MockGateway(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests: list[Request] = []
        self.answers: deque[Answer] = deque()
        self.fallback = refuse("internal")
        self.keeps_bodies = True
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def expect(self, *answers: Answer) -> None:
        """Queues answers, and forgets the requests so far."""
        self.requests.clear()
        self.answers.extend(answers)

    def lines(self) -> list[str]:
        return [it.line for it in self.requests]

    def headers(self, name: str) -> list[str | None]:
        return [it.headers.get(name) for it in self.requests]

    def handle_error(self, *arguments: Any) -> None:
        """Clients hang up on purpose."""


def record(id: str = ID, **fields: Any) -> dict[str, Any]:
    return {"id": id, "generation": 1, "state": "running", **fields}


def reply(body: Any = b"", status: int = 200, headers: dict[str, str] | None = None) -> Answer:
    data = body if isinstance(body, bytes) else json.dumps(body).encode()

    def answer(handler: Handler) -> None:
        handler.begin(status, {"Content-Length": str(len(data)), **(headers or {})})
        handler.wfile.write(data)

    return answer


def error_body(code: str) -> dict[str, Any]:
    status = ApiError._by_code[code].status
    retryable = status in (408, 429, 502, 503) or code == "start_failed"
    return {"code": code, "message": "refused", "request_id": "r1", "retryable": retryable}


def refuse(code: str, headers: dict[str, str] | None = None) -> Answer:
    headers = {"X-Request-Id": "r1", **(headers or {})}
    return reply(error_body(code), ApiError._by_code[code].status, headers)


def hang_up(handler: Handler) -> None:
    """The request has arrived, and its answer is lost."""
    handler.close_connection = True


def stream(*chunks: bytes, then: Answer | None = None) -> Answer:
    """A chunked body. It ends properly, unless `then` takes over."""

    def answer(handler: Handler) -> None:
        handler.begin(200, {"Transfer-Encoding": "chunked"})
        for chunk in filter(None, chunks):
            handler.chunk(chunk)
        if then:
            then(handler)
        else:
            handler.chunk(b"")

    return answer


def stall(action: Callable[[], object] = lambda: None) -> Answer:
    """Does something, and then sends nothing more until the client hangs up."""

    def answer(handler: Handler) -> None:
        action()
        handler.rfile.read()
        hang_up(handler)

    return answer


def event(name: str, id: str, data: Any) -> bytes:
    return f"event: {name}\nid: {id}\ndata: {json.dumps(data, ensure_ascii=False)}\n\n".encode()


START = event("start", "1-0", COMMAND)
EXIT = event("exit", "1-99", {"reason": "exited", "exit_code": 0})
