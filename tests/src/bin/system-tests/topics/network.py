"""What curl cannot do, for the network tests. Run as: network.py FUNCTION ARGUMENT..."""

import ctypes
import fcntl
import http.client
import os
import socket
import ssl
import stat
import sys
import time


def connect(host, port):
    return socket.create_connection((host, int(port)), timeout=60)


def status(stream, *hosts):
    headers = "".join(f"Host: {host}\r\n" for host in hosts)
    stream.sendall(f"GET / HTTP/1.1\r\n{headers}\r\n".encode())
    response = http.client.HTTPResponse(stream)
    response.begin()
    response.read()
    return response.status


def hosts(name, *requests):
    """On a connection for each of plain HTTP and TLS, a request for each list of Host headers."""
    tls = ssl.create_default_context().wrap_socket(
        connect(name, 443), server_hostname=name
    )
    for stream in connect(name, 80), tls:
        print(*(status(stream, *request.split(",")) for request in requests))


def split_hello(address, *names):
    """Sends each hello a few bytes at a time, so that its name spans segments."""
    context = ssl.create_default_context()
    for name in names:
        raw, inward, outward = connect(address, 443), ssl.MemoryBIO(), ssl.MemoryBIO()
        raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        tls = context.wrap_bio(inward, outward, server_hostname=name)

        def drive(step, raw=raw, inward=inward, outward=outward):
            while True:
                try:
                    return step()
                except ssl.SSLWantReadError:
                    pending = outward.read()
                    for at in range(0, len(pending), 11):
                        raw.sendall(pending[at : at + 11])
                        time.sleep(0.002)
                    received = raw.recv(65536)
                    assert received, "the connection ended"
                    inward.write(received)

        drive(tls.do_handshake)
        tls.write(f"GET / HTTP/1.1\r\nHost: {name}\r\n\r\n".encode())
        print(drive(tls.read).split()[1].decode())


def ask(name, server, source=""):
    """Sends a DNS query, and waits for no answer."""
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    udp = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    udp.bind((source, 0))
    udp.sendto(
        bytes.fromhex("000101000001000000000000") + labels + b"\0\0\1\0\1", (server, 53)
    )


def ask_on_control_link(name, server, host_end):
    """Root can find the agent's namespace through one of its sockets."""
    libc, agent = ctypes.CDLL(None), os.pidfd_open(1)
    own = os.stat("/proc/self/ns/net").st_ino
    for number in os.listdir("/proc/1/fd"):
        borrowed = libc.syscall(438, agent, int(number), 0)  # pidfd_getfd
        if borrowed >= 0 and stat.S_ISSOCK(os.fstat(borrowed).st_mode):
            namespace = fcntl.ioctl(borrowed, 0x894C)  # SIOCGSKNS
            if os.fstat(namespace).st_ino != own:
                assert libc.setns(namespace, 0) == 0
                assert os.system(f"ip route add default via {host_end}") == 0
                return ask(name, server)
    sys.exit("the agent's namespace was not found")


def udp(host: str, port: str, size: str = "5") -> None:
    datagrams = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    datagrams.settimeout(60)
    datagrams.connect((host, int(port)))
    sent = os.urandom(int(size))
    datagrams.send(sent)
    try:
        print("echoed" if datagrams.recv(65536) == sent else "damaged")
    except ConnectionRefusedError:
        print("refused")


def crowd(host, port, count):
    """Prints how many connections are greeted at once."""
    greeted = []
    try:
        for _ in range(int(count)):
            stream = connect(host, port)
            if not stream.recv(6):
                break
            greeted.append(stream)
    except ConnectionError:
        pass
    print(len(greeted))


globals()[sys.argv[1]](*sys.argv[2:])
