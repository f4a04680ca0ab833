#!/bin/sh
# Cargo's runner for a user who is not root. Only tests that mount, jail or chown something get root.
case ${CARGO_PKG_NAME-} in
coppice-egress | coppice-guest | coppice-image | coppice-pager | coppice-worker)
    exec sudo --preserve-env env "PATH=$PATH" "$@"
    ;;
*) exec "$@" ;;
esac
