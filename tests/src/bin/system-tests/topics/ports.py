"""A web server for a guest: `python3 ports.py ADDRESS PORT`."""

import base64
import hashlib
import http.server
import socket
import sys
import threading

PAGE = b"""<!doctype html>
<script>
const socket = new WebSocket(`ws://${location.host}/socket`);
socket.onopen = () => socket.send("hello");
socket.onmessage = ({ data }) =>
  fetch("/seen", { method: "POST", body: `${data} at ${location.search} with [${document.cookie}]` });
</script>
"""
WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
released = threading.Event()


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def reply(self, body, kind="text/plain"):
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path == "/seen":
            with open("/tmp/seen", "wb") as seen:
                seen.write(body)
        released.set()
        self.reply(body)

    def do_GET(self):
        if self.path == "/":
            self.reply(PAGE, "text/html")
        elif self.path == "/events":
            self.send_events()
        elif self.path == "/socket":
            self.shout_back()
        else:
            self.reply(f"{self.requestline}\n{self.headers}".encode())

    def send_events(self):
        """The second event waits for a POST, which the test sends once it has the first."""
        released.clear()
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.wfile.write(b"data: first\n\n")
        released.wait()
        self.wfile.write(b"data: second\n\n")
        self.close_connection = True

    def shout_back(self):
        """Answers one short message in capitals."""
        digest = hashlib.sha1(
            (self.headers["Sec-WebSocket-Key"] + WEBSOCKET_GUID).encode()
        )
        self.send_response(101)
        self.send_header("Connection", "Upgrade")
        self.send_header("Upgrade", "websocket")
        self.send_header(
            "Sec-WebSocket-Accept", base64.b64encode(digest.digest()).decode()
        )
        self.end_headers()
        size = self.rfile.read(2)[1] & 0x7F
        mask = self.rfile.read(4)
        text = bytes(
            byte ^ mask[at % 4] for at, byte in enumerate(self.rfile.read(size))
        )
        self.wfile.write(bytes([0x81, size]) + text.upper())
        self.close_connection = True


address, port = sys.argv[1], int(sys.argv[2])


class Server(http.server.ThreadingHTTPServer):
    address_family = socket.AF_INET6 if ":" in address else socket.AF_INET


server = Server((address, port), Handler)
print("listening", flush=True)
server.serve_forever()
