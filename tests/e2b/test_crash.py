"""A guest's kernel panics under a command."""

import pytest
from conftest import Create
from e2b import Sandbox, SandboxException


def test_a_crash_is_named_and_the_advice_revives_the_sandbox(create: Create) -> None:
    sandbox = create()
    sandbox.files.write("kept", "yes")
    with pytest.raises(SandboxException, match="guest_panicked"):
        sandbox.commands.run(
            "sync; echo c > /proc/sysrq-trigger; sleep 20", user="root"
        )
    with pytest.raises(SandboxException, match='on_resume="reboot"'):
        Sandbox.connect(sandbox.sandbox_id)
    revived = Sandbox.connect(sandbox.sandbox_id, on_resume="reboot")
    assert revived.files.read("kept") == "yes"
