"""Serves the latest release on port 8000, and picks up edits to releases.py."""

import importlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import releases

VERSIONS = ["1.8", "1.9", "1.10", "2.0rc1"]


class Page(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        latest = importlib.reload(releases).latest(VERSIONS)
        self.send_response(200)
        self.send_header("Content-Type", "text/plain")
        self.end_headers()
        self.wfile.write(f"The latest release is {latest}".encode())


server = ThreadingHTTPServer(("127.0.0.1", 8000), Page)
print("Listening on port 8000", flush=True)
server.serve_forever()
