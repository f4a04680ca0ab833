#!/bin/bash
# Becomes an interactive shell that reports on each cell where it would show a prompt.
# See `wrapper.py`.

__report() {
    local status=$? error
    error=", \"error\": {\"ename\": \"ExitStatus\", \"evalue\": \"$status\", \"traceback\": []}"
    ((status)) || error=
    echo "{\"cell\": $(<"$__number")$error}" >&"$__reports"
    # A cell may have set one, as a virtual environment's `activate` does.
    PS1=
}

# A cell's last line. What it set must neither silence the shell nor let a later cell end it.
__leave() {
    local status=$?
    set +e
    unset PROMPT_COMMAND
    PROMPT_COMMAND=__report
    return $status
}

if [[ $- != *i* ]]; then
    # With no terminal it complains as it starts, so it gets its standard error only then.
    exec {stderr}>&2
    __number=$1 __reports=$2 __stderr=$stderr exec bash --noediting --rcfile "$0" +H -i 2>/dev/null
fi
# shellcheck disable=SC2154 # It is set just above.
exec 2>&"$__stderr"
export -n __number __reports __stderr
unset HISTFILE
# The first prompt is for no cell.
PS1='' PROMPT_COMMAND='PROMPT_COMMAND=__report'
