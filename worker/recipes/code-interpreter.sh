#!/bin/sh
# The start command of `code-interpreter-v1`, and of the templates that are built on it.

# As with E2B, cells run as root whichever user a template ends with.
if [ "$(id -u)" != 0 ] && sudo -n true; then
    exec sudo -n --preserve-env --set-home env "PATH=$PATH" "$0"
fi
# A cell can kill the server, and nothing else in a sandbox would start it again.
while :; do
    /usr/bin/python3 -I -m coppice_interpreter
    sleep 1
done
