#!/bin/bash
# Makes the root filesystems of the slowest image tests in the current folder, which holds
# Python's packages in `wheels/`. Run as root.
set -euo pipefail

# system TAR ARGUMENT...: the arguments go to mmdebstrap.
system() {
    mmdebstrap --quiet --mode=root --variant=apt \
        --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
        "${@:2}" bookworm "$1" ${COPPICE_DEBIAN_MIRROR:+"$COPPICE_DEBIAN_MIRROR"}
}

# It has no `modprobe`.
system docker.tar --include=docker.io,docker-compose

# Debian's JDK has a JKS store. The one in /opt/jdk is in the format of JDK 18 and later.
# shellcheck disable=SC2016 # The hook's own shell expands it.
system tls-clients.tar \
    --include=ca-certificates,chromium-headless-shell,nodejs,openjdk-17-jre-headless \
    --include=python3,skopeo,sudo \
    --customize-hook='copy-in wheels /opt' \
    --customize-hook='set -e
        chroot "$1" useradd --create-home user
        echo "user ALL=(ALL) NOPASSWD: ALL" >>"$1/etc/sudoers"
        mkdir -p "$1/opt/jdk/lib/security"
        chroot "$1" keytool -importcert -noprompt -file /etc/ssl/certs/ISRG_Root_X1.pem \
            -keystore /opt/jdk/lib/security/cacerts -storetype pkcs12 -storepass changeit \
            -J-Dkeystore.pkcs12.certProtectionAlgorithm=NONE -J-Dkeystore.pkcs12.macAlgorithm=NONE'
