ARG BASE
FROM $BASE
RUN --mount=type=cache,target=/var/cache/apt,sharing=locked \
    --mount=type=cache,target=/var/lib/apt,sharing=locked \
    --mount=type=tmpfs,target=/tmp/work \
    apt-get update && touch /tmp/work/scratch && apt-get install -y --no-install-recommends \
        ca-certificates \
        git
