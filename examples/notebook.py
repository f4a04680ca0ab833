"""A process that keeps notes in its memory and nowhere else.

notebook.py serve      holds the notes
notebook.py add NOTE   adds one, and prints them all
notebook.py show       prints them all
"""

import socket
import sys
import time

# An abstract address, so that not even the socket is on the disk.
ADDRESS = "\0notebook"


def serve() -> None:
    notes: list[str] = []
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(ADDRESS)
        listener.listen()
        while True:
            connection, _ = listener.accept()
            with connection, connection.makefile() as request:
                notes.extend(request.read().splitlines())
                connection.sendall(", ".join(notes).encode())


def ask(note: str = "") -> str:
    deadline = time.monotonic() + 60
    with socket.socket(socket.AF_UNIX) as connection:
        # The server may have been started only a moment ago.
        while connection.connect_ex(ADDRESS) != 0:
            if time.monotonic() > deadline:
                sys.exit("no notebook is running; start one with `notebook.py serve`")
            time.sleep(0.1)
        connection.sendall(note.encode())
        connection.shutdown(socket.SHUT_WR)
        with connection.makefile() as answer:
            return answer.read()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["serve"]:
            serve()
        case ["add", note]:
            print(ask(note))
        case ["show"]:
            print(ask())
        case _:
            sys.exit(__doc__)
