#!/bin/sh
# Leaves `disk`, the root filesystem of the `code-interpreter-v1` template.
# shellcheck source-path=SCRIPTDIR source=system.sh
. "$(dirname "$0")/system.sh"

install_system nodejs python3-bs4 python3-ipykernel python3-jupyter-client python3-matplotlib \
    python3-openpyxl python3-pandas python3-requests python3-scipy python3-seaborn \
    python3-sklearn python3-sympy python3-tornado

echo 'I: installing the interpreter'
LIBRARIES=/usr/lib/python3/dist-packages
PACKAGE=$LIBRARIES/coppice_interpreter
cp -r "$(dirname "$0")/coppice_interpreter" "root$PACKAGE"
chmod -R a+rX "root$PACKAGE"
chroot root python3 -m compileall -q "$PACKAGE"
install "$(dirname "$0")/code-interpreter.sh" root/usr/local/bin/code-interpreter

# Debian's pandas and matplotlib stop working if pip replaces NumPy 1 under them. A virtual
# environment does not read this file.
echo 'numpy<2' >root/etc/pip-constraints.txt
printf '[install]\nconstraint = /etc/pip-constraints.txt\n' >root/usr/pip.conf
# These 380 MiB serve only to build and test the libraries.
rm -r root/usr/include/boost root/usr/lib/x86_64-linux-gnu/openblas-pthread/*.a
find "root$LIBRARIES" -type d -name tests -prune -exec rm -r {} +
# No client can reach the kernel's debugger, and loading it is a quarter of the kernel's start.
rm -r "root$LIBRARIES/debugpy"
# Else each new machine would index the fonts.
chroot root env -i HOME=/root python3 -c 'import matplotlib.font_manager'
make_disk 2048M
