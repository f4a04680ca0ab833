# shellcheck shell=sh
# Coppice writes this file.

# /etc/profile may have replaced the PATH that the command was given. This restores it, after any
# directory that was added since and is not one of the system's usual ones.
if [ -n "${COPPICE_PATH-}" ]; then
    coppice_known=$COPPICE_PATH:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
    coppice_known=:$coppice_known:/usr/local/games:/usr/games:
    coppice_rest=$PATH:
    coppice_added=
    while [ -n "$coppice_rest" ]; do
        case $coppice_known in
        *":${coppice_rest%%:*}:"*) ;;
        *) coppice_added=$coppice_added${coppice_rest%%:*}: ;;
        esac
        coppice_rest=${coppice_rest#*:}
    done
    export PATH="$coppice_added$COPPICE_PATH"
    unset coppice_known coppice_rest coppice_added
fi

# Alpine's /etc/profile sets this pager.
if [ "${PAGER-}" = less ]; then
    export PAGER="${COPPICE_PAGER-less}"
fi

# `su -` and sshd start a shell without the certificate variables.
