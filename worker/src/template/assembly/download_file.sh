# shellcheck shell=sh
# Fetches $URL to /download/$NAME, in a VM of the `base` template.
set -eu
rm -rf /download
mkdir /download
room=$(($(stat -f -c '%a * %S' /download)))

status=0
curl --silent --show-error --fail --globoff --location --max-redirs 10 --proto '=http,https' \
    --connect-timeout 60 --speed-limit 1 --speed-time 120 --max-filesize "$room" \
    --url "$URL" >"/download/$NAME" || status=$?
# These are curl's codes for a failed write and for a length above the limit.
if [ "$status" = 23 ] || [ "$status" = 63 ]; then
    echo "the file exceeds the $((room >> 20)) MiB that are free; give the build more disk_mib" >&2
fi
chmod 600 "/download/$NAME"
exit "$status"
