"""Commands, terminals, files and ports."""

import asyncio
import io
import os

import httpx
import pytest
from conftest import PATIENCE_S, Create
from e2b import (
    AsyncSandbox,
    AuthenticationException,
    CommandExitException,
    FileNotFoundException,
    FilesystemEvent,
    FilesystemEventType,
    FileType,
    InvalidArgumentException,
    PtySize,
    Sandbox,
    TimeoutException,
)

# Answers every GET with the headers that it came with. Given a certificate, it speaks TLS.
SERVER = """
import http.server as s, sys
class Echo(s.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        body = str(self.headers).lower().encode()
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
server = s.HTTPServer(("0.0.0.0", 8000), Echo)
if sys.argv[1:]:
    import ssl
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(sys.argv[1])
    server.socket = tls.wrap_socket(server.socket, server_side=True)
print("listening", flush=True)
server.serve_forever()
"""


def serve(sandbox: Sandbox, certificate: str = "") -> None:
    sandbox.files.write("server.py", SERVER)
    server = sandbox.commands.run(
        f"python3 -S server.py {certificate}", background=True, timeout=0
    )
    assert "listening" in (next(iter(server))[0] or "")


def visit(sandbox: Sandbox, port: int, **headers: str) -> httpx.Response:
    headers["Host"] = sandbox.get_host(port)
    return httpx.get(os.environ["E2B_SANDBOX_URL"], headers=headers, timeout=PATIENCE_S)


def test_a_command_runs_as_user_with_its_variables(sandbox: Sandbox) -> None:
    script = 'echo "$USER $PWD $FROM $TO $E2B_SANDBOX_ID"; echo oops >&2; exit 3'
    with pytest.raises(CommandExitException) as ended:
        sandbox.commands.run(script, envs={"TO": "é $(x)"})
    assert (
        ended.value.stdout == f"user /home/user sandbox é $(x) {sandbox.sandbox_id}\n"
    )
    assert (ended.value.stderr, ended.value.exit_code) == ("oops\n", 3)
    assert sandbox.commands.run("pwd", user="root").stdout == "/root\n"


def test_a_path_holds_in_the_login_shell(sandbox: Sandbox) -> None:
    path = "/opt/x/bin:/usr/bin:/bin"
    assert sandbox.commands.run("echo $PATH", envs={"PATH": path}).stdout == f"{path}\n"


def test_a_wrong_user_or_folder_is_refused(sandbox: Sandbox) -> None:
    with pytest.raises(AuthenticationException, match="nobody-here"):
        sandbox.commands.run("true", user="nobody-here")
    with pytest.raises(InvalidArgumentException, match="/no/such"):
        sandbox.commands.run("true", cwd="/no/such")


def test_a_process_is_listed_rejoined_fed_and_killed(sandbox: Sandbox) -> None:
    cat = sandbox.commands.run("cat", background=True, stdin=True, envs={"A": "b"})
    cat.disconnect()
    [listed] = [it for it in sandbox.commands.list() if it.pid == cat.pid]
    assert (listed.args[-1], listed.envs) == ("cat", {"A": "b"})
    again = sandbox.commands.connect(cat.pid)
    again.send_stdin("hello")
    again.close_stdin()
    assert again.wait().stdout == "hello"
    assert not sandbox.commands.kill(cat.pid)

    sleeper = sandbox.commands.run("sleep 600", background=True)
    assert sleeper.kill()
    with pytest.raises(CommandExitException) as ended:
        sleeper.wait()
    assert ended.value.exit_code == -1
    with pytest.raises(TimeoutException):
        sandbox.commands.run("sleep 600", timeout=1)


def test_a_terminal_takes_its_size_and_keys(sandbox: Sandbox) -> None:
    terminal, screen = sandbox.pty.create(PtySize(rows=24, cols=80)), bytearray()
    sandbox.pty.resize(terminal.pid, PtySize(rows=31, cols=101))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    assert terminal.wait(on_pty=screen.extend).exit_code == 0
    assert b"31 101" in screen


def test_files_go_both_ways_in_every_encoding(sandbox: Sandbox) -> None:
    content = os.urandom(1 << 20) + b"\r\n--"
    sandbox.files.write("a/form", content)
    sandbox.files.write("a/raw", io.BytesIO(content), use_octet_stream=True, gzip=True)
    assert sandbox.files.read("a/form", format="bytes", gzip=True) == content
    assert sandbox.files.read("a/raw", format="bytes") == content
    names = ["a/b/née.txt", "a/b/empty"]
    written = sandbox.files.write_files([{"path": name, "data": ""} for name in names])
    assert [it.path for it in written] == [f"/home/user/{name}" for name in names]
    assert sandbox.files.read("a/b/empty") == ""
    with pytest.raises(FileNotFoundException):
        sandbox.files.read("a/missing")


def test_a_mounted_file_is_written_in_place(sandbox: Sandbox) -> None:
    sandbox.commands.run("touch source bound && sudo mount --bind source bound")
    sandbox.files.write("bound", "new")
    assert sandbox.files.read("source") == "new"


def test_folders_are_made_listed_moved_and_removed(sandbox: Sandbox) -> None:
    assert [sandbox.files.make_dir("tree/inner") for _ in range(2)] == [True, False]
    sandbox.files.write("tree/inner/file", "four", metadata={"by": "me"})
    moved = sandbox.files.rename("tree/inner/file", "tree/other/file")
    assert (moved.size, moved.owner, moved.permissions) == (4, "user", "-rw-r--r--")
    assert moved.metadata == {"by": "me"}
    listed = [(it.name, it.type) for it in sandbox.files.list("tree", depth=100)]
    assert listed == [
        ("inner", FileType.DIR),
        ("other", FileType.DIR),
        ("file", FileType.FILE),
    ]
    sandbox.files.remove("tree")
    sandbox.files.remove("tree")
    assert not sandbox.files.exists("tree")


def test_a_watch_is_polled_or_streamed(sandbox: Sandbox) -> None:
    sandbox.files.make_dir("watched")
    watch = sandbox.files.watch_dir("watched")
    sandbox.files.write("watched/one", "1")
    first = watch.get_new_events()[0]
    assert (first.type, first.name) == (FilesystemEventType.CREATE, "one")
    assert watch.get_new_events() == []
    watch.stop()

    async def streamed() -> FilesystemEvent:
        same = await AsyncSandbox.connect(sandbox.sandbox_id)
        events: asyncio.Queue[FilesystemEvent] = asyncio.Queue()
        stream = await same.files.watch_dir("watched", events.put_nowait)
        await same.files.remove("watched/one")
        event = await asyncio.wait_for(events.get(), PATIENCE_S)
        await stream.stop()
        return event

    assert asyncio.run(streamed()).type == FilesystemEventType.REMOVE


def test_a_signed_url_opens_one_file_in_one_direction(sandbox: Sandbox) -> None:
    upload = sandbox.upload_url("signed", use_signature_expiration=600)
    assert httpx.post(upload, files={"file": b"secret"}).status_code == 200
    download = sandbox.download_url("signed")
    assert httpx.get(download).text == "secret"
    assert httpx.get(download, headers={"Range": "bytes=2-3"}).text == "cr"
    assert httpx.get(upload).status_code == 401
    assert httpx.get(download.replace("path=signed", "path=.bashrc")).status_code == 401
    late = httpx.get(sandbox.download_url("signed", use_signature_expiration=-9))
    assert late.json() == {"code": 401, "message": "signature is already expired"}


def test_ports_are_public_by_default_but_for_the_interpreters(sandbox: Sandbox) -> None:
    serve(sandbox)
    assert f"host: {sandbox.get_host(8000)}" in visit(sandbox, 8000).text
    closed = visit(sandbox, 8001, **{"E2b-Sandbox-Id": sandbox.sandbox_id})
    assert (closed.status_code, "port is not open" in closed.text) == (502, True)
    assert visit(sandbox, 49999).status_code == 403


def test_a_private_port_that_speaks_tls_takes_the_traffic_token_and_never_sees_it(
    create: Create,
) -> None:
    network = {"allow_public_traffic": False, "mask_request_host": "inner.test:${PORT}"}
    private = create(network={**network, "https_ports": [8000]})
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=own -keyout - -out -"
    private.commands.run(f"{request} >own.pem")
    serve(private, "own.pem")
    token = private.traffic_access_token
    assert token and visit(private, 8000).status_code == 403
    assert (
        visit(private, 8000, **{"E2B-Traffic-Access-Token": "0" * 64}).status_code
        == 403
    )
    seen = visit(private, 8000, **{"E2B-Traffic-Access-Token": token}).text
    assert "host: inner.test:8000" in seen and token not in seen
    access = private._envd_access_token
    seen = visit(private, 8000, **{"X-Access-Token": access}).text
    assert "host: inner.test:8000" in seen and access not in seen
