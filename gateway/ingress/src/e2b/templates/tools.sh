#!/bin/sh
# Adds the programs that E2B's clients count on.
missing=
for need in bash:bash sudo:sudo curl:curl git:git ss:iproute2 pgrep:procps; do
    command -v "${need%:*}" >/dev/null || missing="$missing ${need#*:}"
done
[ -n "$missing" ] || exit 0

add() {
    if command -v apt-get >/dev/null; then
        apt-get -qq update &&
            DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "$@"
    elif command -v apk >/dev/null; then
        apk add --no-cache "$@"
    elif command -v dnf >/dev/null; then
        # shellcheck disable=SC2046 # They are words.
        dnf -q -y install $(echo "$@" | sed s/iproute2/iproute/)
    else
        return 1
    fi
}
# shellcheck disable=SC2086 # They are words.
add ca-certificates $missing || echo "could not install:$missing" >&2
[ -x /bin/bash ] && exit 0
echo "E2B's clients need /bin/bash, so use an image that has it" >&2
exit 1
