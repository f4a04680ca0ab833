#!/bin/sh
# Run before SeaweedFS starts: repair-indexes.sh WEED DATA_DIR
#
# A vacuum replaces a volume's .dat and .idx files by renaming a .cpd and then a .cpx. A crash
# between the two leaves an index that describes the old data, which SeaweedFS 4.18 does not notice.
# A vacuum that is abandoned can leave the same names behind, so the index is rebuilt from the data.
set -eu
for index in "$2"/*.cpx; do
    volume=${index%.cpx}
    if [ -e "$index" ] && [ ! -e "$volume.cpd" ]; then
        "$1" -logtostderr fix "$volume.dat"
        rm "$index"
    fi
done
