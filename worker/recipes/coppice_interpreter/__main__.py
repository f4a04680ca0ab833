"""Warms the default context, then listens. So a port that answers means a ready interpreter."""

import asyncio
import tempfile
from pathlib import Path

from .contexts import Contexts
from .server import application

PORT = 49999
# A header brings the sandbox's variables.
HEADER_BYTES = 256 << 10


async def serve(sockets: Path) -> None:
    contexts = Contexts(sockets)
    await contexts.default("python").warm_up()
    # The gateway checks callers, and its connections arrive on loopback.
    application(contexts).listen(PORT, "127.0.0.1", max_header_size=HEADER_BYTES)
    await asyncio.Event().wait()


with tempfile.TemporaryDirectory(prefix="interpreter-", dir="/dev/shm") as folder:
    asyncio.run(serve(Path(folder)))
