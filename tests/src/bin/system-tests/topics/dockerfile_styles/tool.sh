#!/bin/sh
# Stands in for uv, cargo, npm and the like, which would need the internet. It records what a step
# lets it see, and leaves files where the real program would. Builders that differ in a step's user,
# directory, variables or mounts therefore make different trees. It runs only inside a build.
set -eu
name=${0##*/}
variables='APP_.*|PATH|VERSION|USERNAME|TZ|DEBIAN_FRONTEND|UV_LINK_MODE|PYTHON_VERSION'
variables="$variables|CONDA_D.*|GOOS|GOARCH|CGO_ENABLED|NODE_ENV|PLAYWRIGHT_.*"
record=$(
    echo "$name $*, as $(id -u):$(id -g) in $PWD"
    env | grep -E "^($variables)=" | sort
    [ "$PWD" = / ] || find . -type f -exec md5sum {} + | sort
)

leave() {
    mkdir -p "$(dirname "$1")"
    echo "$record" >>"$1"
}

leave "/var/log/steps/$(id -u)"
for cache in /root/.cache/uv /root/.m2 /go/pkg/mod /usr/local/cargo/registry /var/cache/apt; do
    [ ! -d "$cache" ] || leave "$cache/download"
done
case "$name $1" in
'uv sync') leave .venv/lib/installed ;;
'npm ci') leave node_modules/installed ;;
'cargo build') leave target/release/app ;;
esac
while [ $# -gt 1 ]; do
    [ "$1" != -o ] || leave "$2"
    shift
done
