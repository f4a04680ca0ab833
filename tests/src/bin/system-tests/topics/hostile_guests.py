"""Run as root in a test's guest: freezes the agent, and with `babble` answers in its place."""

import ctypes
import os
import select
import socket
import sys
import time

PTRACE_SEIZE, PTRACE_INTERRUPT, PIDFD_GETFD = 0x4206, 0x4207, 438
libc = ctypes.CDLL(None)

# The agent must first answer the request that started this.
time.sleep(1)
for request in (PTRACE_SEIZE, PTRACE_INTERRUPT):
    for thread in os.listdir("/proc/1/task"):
        libc.ptrace(request, int(thread), None, None)

stolen = []
if "babble" in sys.argv:
    agent = os.pidfd_open(1)
    for fd in os.listdir("/proc/1/fd"):
        if os.readlink(f"/proc/1/fd/{fd}").startswith("socket:"):
            copy = socket.socket(fileno=libc.syscall(PIDFD_GETFD, agent, int(fd), 0))
            if copy.family == socket.AF_INET:
                stolen.append(copy)

while True:
    for ready in select.select(stolen, [], [])[0]:
        try:
            if ready.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                stolen.append(ready.accept()[0])
            else:
                stolen.remove(ready)
                ready.sendall(b"\xff" * 65536)
        except OSError:
            pass
