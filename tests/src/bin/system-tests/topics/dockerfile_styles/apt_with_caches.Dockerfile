ARG BASE
FROM $BASE
RUN --mount=type=cache,target=/var/cache/apt,sharing=locked \
    --mount=type=cache,target=/var/lib/apt,sharing=locked \
    --mount=type=tmpfs,target=/tmp/work \
    apt-get update && touch /tmp/work/scratch && apt-get install -y --no-install-recommends \
        ca-certificates \
        git

# BuildKit removes the mount points that it makes. buildah 1.28 leaves some, depending on where its
# own store is.
# buildah: RUN rmdir /var/cache/apt /var/lib/apt /tmp/work || true
