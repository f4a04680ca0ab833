#!/bin/sh
# Leaves `disk`, the root filesystem of the `base` template.
# shellcheck source-path=SCRIPTDIR source=system.sh
. "$(dirname "$0")/system.sh"

# shellcheck disable=SC2119 # It needs no further packages.
install_system
make_disk 1024M
