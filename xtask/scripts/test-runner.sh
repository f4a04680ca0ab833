#!/bin/sh
# Cargo's runner for a user who is not root. Only tests that mount or jail something get root.
case ${CARGO_PKG_NAME-} in
coppice-pager | coppice-worker) exec sudo --preserve-env env "PATH=$PATH" "$@" ;;
*) exec "$@" ;;
esac
