#!/bin/sh
# Becomes the given command, and sends it SIGTERM once standard input closes. Whoever holds the
# other end can stop it without being root, and cannot die and leave it running.
exec 3<&0
{
    read -r _ <&3
    kill $$
} >/dev/null 2>&1 &
exec "$@" </dev/null 3<&-
