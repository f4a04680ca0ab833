"""Overwrites the start of a file or a directory through the disk's device, behind ext4's back."""

import fcntl
import os
import struct
import sys

FIFREEZE, FITHAW = 0xC0045877, 0xC0045878
FS_IOC_FIEMAP = 0xC020660B

target = os.open(sys.argv[1], os.O_RDONLY)
# A freeze empties the journal, whose copy of the block would otherwise be read in its place.
fcntl.ioctl(target, FIFREEZE, 0)
fcntl.ioctl(target, FITHAW, 0)
# The request is for one extent, whose place on the disk is the answer's sixth 64-bit word.
request = struct.pack("=QQIIII", 0, 4096, 0, 0, 1, 0) + bytes(56)
(place,) = struct.unpack_from("=Q", fcntl.ioctl(target, FS_IOC_FIEMAP, request), 40)
disk = os.open("/dev/vda", os.O_WRONLY | os.O_SYNC)
os.pwrite(disk, b"\xff" * 4096, place)
