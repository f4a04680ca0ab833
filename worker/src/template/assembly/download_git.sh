# shellcheck shell=sh
# Leaves $SUBDIR of the repository at $URL in /download, in a VM of the `base` template. Prints the
# ids of the commit and of $REFERENCE, which differ for an annotated tag.
set -eu
umask 022
export GIT_TERMINAL_PROMPT=0 GIT_HTTP_LOW_SPEED_LIMIT=1 GIT_HTTP_LOW_SPEED_TIME=120
rm -rf /download /checkout
git -c init.defaultBranch=main init --quiet --template= /checkout
cd /checkout
git remote add origin "$URL"
git fetch --quiet --depth=1 --no-tags -- origin "$REFERENCE"
git -c core.logAllRefUpdates=false checkout --quiet --detach FETCH_HEAD
if [ "$HAS_SUBMODULES" = true ] && [ -f .gitmodules ]; then
    git submodule --quiet update --init --recursive --depth=1 >&2
fi
git rev-parse HEAD FETCH_HEAD

if [ "$KEEPS_GIT_DIR" = true ] && [ -z "$SUBDIR" ]; then
    # With its tag, `git describe` works.
    if grep -q "[[:space:]]tag '" .git/FETCH_HEAD; then
        git update-ref "refs/tags/${REFERENCE#refs/tags/}" FETCH_HEAD
    fi
    # A password in the URL must not reach the template.
    rm -rf .git/FETCH_HEAD .git/logs
    find .git -name config -type f -exec sed -i 's|://[^/]*@|://|' {} +
else
    find . -name .git -prune -exec rm -rf {} +
fi
if [ ! -d "/checkout/$SUBDIR" ] || [ -L "/checkout/$SUBDIR" ]; then
    echo "the repository has no directory $SUBDIR" >&2
    exit 1
fi
cd /
mv "/checkout/$SUBDIR" /download
