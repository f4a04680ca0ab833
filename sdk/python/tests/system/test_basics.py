import asyncio
import os
from pathlib import Path

import pytest

import coppice
from coppice import AsyncSandbox, Client, Sandbox

from .support import eventually, read_until

# Answers one connection after another with what it was sent, once that ends or has a blank line.
ECHO_SERVER = r"""
use IO::Socket::INET;
$server = IO::Socket::INET->new(LocalAddr => "127.0.0.1:8000", Listen => 5, ReuseAddr => 1) or die;
while ($client = $server->accept) {
    $got = "";
    while (<$client>) { last if /^\r$/; $got .= $_ }
    print $client "HTTP/1.0 200 OK\r\n\r\n$got";
    close $client;
}
"""


def test_a_command_gives_its_exact_output_and_status(box: Sandbox) -> None:
    seen: list[str] = []
    script = r'cat; echo " $FROM $PWD"; printf "\377" >&2; exit 3'
    result = box.run(script, stdin="é", cwd="/tmp", on_stdout=seen.append)
    assert (result.stdout, result.stderr_bytes) == ("é sandbox /tmp\n", b"\xff")
    assert (result.exit_code, result.ok, "".join(seen)) == (3, False, result.stdout)
    assert box.command(result.id).wait() == result
    with pytest.raises(coppice.ProgramNotFoundError):
        box.run(["no-such-program"])


def test_a_block_kills_the_command_that_it_started(box: Sandbox) -> None:
    with box.start(["cat"], stdin_open=True) as cat, cat.events() as events:
        cat.write("ping")
        assert read_until(events, b"ping") == b"ping"
    assert cat.wait().signal == 9


def test_a_terminal_takes_keys_and_a_size(box: Sandbox) -> None:
    with box.terminal() as shell:
        shell.resize(100, 30)
        shell.write("stty size; exit 7\n")
        result = shell.wait()
    assert "30 100" in result.stdout and result.exit_code == 7


def test_files_and_directories_go_both_ways(box: Sandbox, tmp_path: Path) -> None:
    source, copy, content = tmp_path / "source", tmp_path / "copy", os.urandom(300_000)
    (source / "empty").mkdir(parents=True)
    (source / "tool").write_bytes(content)
    (source / "tool").chmod(0o755)
    (source / "link").symlink_to("tool")
    box.files.upload(source, "/srv/my project")
    with box.files.watch("/srv/my project") as changes:
        box.files.write("/srv/my project/a&b", "é", mode=0o600)
        assert any(it.path == "a&b" for it in changes)
    box.files.move("/srv/my project/a&b", "/srv/my project/note")
    assert box.files.read_text("/srv/my project/note") == "é"
    assert box.files.stat("/srv/my project/note").mode == "600"

    box.files.download("/srv/my project", copy)
    names = [it.name for it in box.files.list("/srv/my project")]
    assert sorted(os.listdir(copy)) == names == ["empty", "link", "note", "tool"]
    assert (copy / "link").read_bytes() == content and os.access(copy / "tool", os.X_OK)
    box.files.remove("/srv/my project")
    assert not box.files.exists("/srv/my project")


def test_a_port_takes_requests_and_tunnels(box: Sandbox) -> None:
    with box.start(["perl", "-e", ECHO_SERVER]):
        eventually(lambda: box.request(8000), coppice.PortClosedError)
        box.revoke_tokens()
        echo = box.request(8000, "/a?b=1").text
        assert echo.startswith("GET /a?b=1 ") and "authorization" not in echo.lower()
        with box.tunnel(8000) as tunnel:
            tunnel.send(b"raw")
            tunnel.send_eof()
            assert b"".join(iter(tunnel.receive, b"")).endswith(b"\r\n\r\nraw")

        async def through_async_tunnel() -> bytes:
            async with AsyncSandbox.get(box.id) as same, same.tunnel(8000) as tunnel:
                await tunnel.send(b"\r\n")
                return await tunnel.receive()

        assert asyncio.run(through_async_tunnel()).startswith(b"HTTP/1.0")
    assert box.id in box.port_url(8000).url


def test_async_branches_run_at_once_and_are_compared(box: Sandbox, client: Client) -> None:
    async def attempt(branch: AsyncSandbox, word: str) -> tuple[str, bytes]:
        await branch.run(f"echo {word} >> /work/answer", check=True)
        return branch.id, await branch.patch(path="/work")

    async def main() -> list[tuple[str, bytes]]:
        async with AsyncSandbox.get(box.id) as same:
            await same.files.write("/work/answer", "start\n")
            return await same.map(attempt, ["left", "right"])

    (left, left_patch), (right, right_patch) = asyncio.run(main())
    assert b"+left" in left_patch and b"+right" in right_patch and b"+left" not in right_patch
    states = [client.sandboxes.get(it).state for it in (left, right, box.id)]
    assert states == ["deleted", "deleted", "running"]
