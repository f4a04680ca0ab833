#!/usr/bin/env bash
# What the tests' scripts make images with. They run in a folder of their own.
set -euo pipefail

buildah() {
    command buildah --root "$PWD/store" --runroot "$PWD/run" --storage-driver vfs "$@"
}

# take ROOT PROGRAM PATH: puts a program of this host in a root filesystem, with its libraries.
take() {
    local program library
    program=$(type -P "$2")
    install -D "$program" "$1$3"
    for library in $(ldd "$program" | grep -o '/[^ ]*' || true); do
        install -D "$library" "$1$library"
    done
}

# busybox_root ROOT: a system laid out as Alpine is, with no bash and its own bundle of authorities.
busybox_root() {
    local applet
    take "$1" busybox /bin/busybox
    for applet in $(busybox --list); do
        [ -e "$1/bin/$applet" ] || ln -s busybox "$1/bin/$applet"
    done
    mkdir -p "$1"/{etc/ssl,home/app,run/app}
    printf 'root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/home/app:/bin/sh\n' >"$1/etc/passwd"
    printf 'root:x:0:\napp:x:1000:\n' >"$1/etc/group"
    echo 'its own authorities' >"$1/etc/ssl/cert.pem"
    echo 'nameserver 192.0.2.1' >"$1/etc/resolv.conf"
}

# push COMMAND... IMAGE NAME: to the test registry.
push() {
    buildah "${@:1:$#-2}" --creds ada:sesame --tls-verify=false \
        "${*: -2:1}" "docker://127.0.0.1:5000/${!#}"
}

# saved ARCHIVE LAYER...: what `docker save` would write for an image of just these tars.
saved() {
    local archive=$1 layer digests='' names=''
    shift
    for layer; do
        digests+="\"sha256:$(gzip -dcf "$layer" | sha256sum | cut -d' ' -f1)\","
        names+="\"$layer\","
    done
    echo "{\"os\":\"linux\",\"architecture\":\"amd64\",\"rootfs\":{\"diff_ids\":[${digests%,}]}}" >config
    echo "[{\"Config\":\"config\",\"Layers\":[${names%,}]}]" >manifest.json
    tar -cf "$archive" manifest.json config "$@"
}
