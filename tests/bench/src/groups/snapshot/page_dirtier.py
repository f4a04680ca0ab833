"""Holds an area of memory and a file, and overwrites scattered pages of both when asked.

Its arguments are the pages in each area and the most that it will be asked to write. Each line of
input says how many to write in each. It prints a line whenever it is ready for the next.
"""

import mmap
import os
import random
import sys

PAGE = 4096
area_pages, most_pages = map(int, sys.argv[1:])

# Made once, so that a round changes no memory but the pages that it means to.
noise = mmap.mmap(-1, most_pages * PAGE, mmap.MAP_PRIVATE)
noise.write(os.urandom(len(noise)))
noise = memoryview(noise)
memory = mmap.mmap(-1, area_pages * PAGE, mmap.MAP_PRIVATE)
# Past the guest's page cache, where each page would change a second time.
disk = os.open("scribbles", os.O_CREAT | os.O_WRONLY | os.O_DIRECT)
for _ in range(area_pages // most_pages):
    memory.write(noise)
    os.write(disk, noise)
print("ready", flush=True)

for shift, line in enumerate(sys.stdin, 1):
    # Even pages only, so that no two are neighbours.
    for index, page in enumerate(random.sample(range(0, area_pages, 2), int(line))):
        start = (index + shift) % most_pages * PAGE
        memory[page * PAGE : (page + 1) * PAGE] = noise[start : start + PAGE]
        os.pwrite(disk, noise[start : start + PAGE], page * PAGE)
    print("ready", flush=True)
