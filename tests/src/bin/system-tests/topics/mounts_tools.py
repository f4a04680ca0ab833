"""Run in a test's guest, on a volume: makes a database, a mapped file and a wheel."""

import mmap
import sqlite3
import zipfile

with sqlite3.connect("db") as db:
    db.execute("create table t (n)")
    db.executemany("insert into t values (?)", [(n,) for n in range(100)])
db.close()

with open("mapped", "w+b") as file:
    file.truncate(1 << 20)
    with mmap.mmap(file.fileno(), 0) as pages:
        pages[-7:] = b"mapped\n"

with zipfile.ZipFile("greeting-1-py3-none-any.whl", "w") as wheel:
    wheel.writestr("greeting.py", "print('hello')\n")
    info = "greeting-1.dist-info"
    wheel.writestr(
        f"{info}/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1\n"
    )
    wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
    wheel.writestr(f"{info}/RECORD", "")
