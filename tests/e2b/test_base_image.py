"""What programs that were written for `e2bdev/base` expect of it."""

from collections.abc import Iterator

import pytest
from conftest import MEMORY_MB, PATIENCE_S
from e2b import Sandbox, Template

FILES = {
    "answer.c": '#include <stdio.h>\nint main() { printf("%d\\n", 6 * 7); }\n',
    "other.cc": "int main() { return 0; }\n",
    "tool/package.json": '{"name": "tool", "version": "1.0.0", "bin": "tool.js"}',
    "tool/tool.js": "#!/usr/bin/env node\nconsole.log(6 * 7);\n",
}
# Each of these prints 42.
SCRIPTS = {
    "cc": "make -s answer other && ./other && ./answer",
    "npm": "sudo npm install --global --offline --silent ./tool && tool",
    "patch": "echo 1 >a; echo 42 >b; diff -u a b >ab; patch -s a ab && cat a",
    "unzip": "echo 42 >z && zip -q z.zip z && unzip -p z.zip",
    "xz": "echo 42 | xz -0 | xz -d",
    "jq": """echo '{"a": [42]}' | jq '.a[0]'""",
    "ssh": "ssh -G -p 42 host.test 2>/dev/null | sed -n 's/^port //p'",
    "wget": """echo 42 >page; python3 -m http.server 8000 >/dev/null 2>&1 &
               wget -qO- --retry-connrefused --tries=0 --waitretry=1 127.0.0.1:8000/page""",
    # As libfuse does, it passes a socket on which the helper returns the mounted device.
    "fuse": """mkdir mnt && python3 -c '
import os, socket, subprocess
ours, theirs = socket.socketpair()
os.environ["_FUSE_COMMFD"] = str(theirs.fileno())
mount = ["fusermount3", "-o", "fsname=42", "mnt"]
subprocess.run(mount, pass_fds=[theirs.fileno()], check=True)
' && grep /home/user/mnt /proc/mounts | cut -d' ' -f1 && fusermount -uz mnt""",
}


@pytest.fixture(scope="module")
def built() -> Iterator[Sandbox]:
    Template.build(Template().from_base_image(), "tools", memory_mb=MEMORY_MB)
    with Sandbox.create("tools", timeout=3600) as sandbox:
        for path, text in FILES.items():
            sandbox.files.write(path, text)
        yield sandbox
    assert Template.delete("tools")


@pytest.mark.parametrize("tool", SCRIPTS)
def test_the_default_user_can_use(built: Sandbox, tool: str) -> None:
    assert built.commands.run(SCRIPTS[tool], timeout=3 * PATIENCE_S).stdout == "42\n"
