"""Run as root in a test's guest: sends nonsense on its mount's connection."""

import ctypes
import os
import socket

PIDFD_GETFD, VOLUME_PORT = 438, 1025
libc = ctypes.CDLL(None)

agent = os.pidfd_open(1)
for fd in os.listdir("/proc/1/fd"):
    path = f"/proc/1/fd/{fd}"
    if not os.path.exists(path) or not os.readlink(path).startswith("socket:"):
        continue
    with socket.socket(fileno=libc.syscall(PIDFD_GETFD, agent, int(fd), 0)) as copy:
        is_listener = copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        is_mount = (
            copy.family == socket.AF_INET and copy.getsockname()[1] == VOLUME_PORT
        )
        if is_mount and not is_listener:
            # It announces a message of 4 GiB.
            copy.send(b"\xff" * 1024)
            print("sent")
            break
