ARG BASE
FROM $BASE AS features
COPY scripts /features/git

FROM $BASE
RUN --mount=type=bind,from=features,source=/features/git,target=/tmp/feature \
    cp -a /tmp/feature /tmp/run && cd /tmp/run && ./install.sh && rm -rf /tmp/run
LABEL devcontainer.metadata="[{\"id\": \"git\"}]"

# BuildKit removes the mount points that it makes. buildah 1.28 leaves some, depending on where its
# own store is.
# buildah: RUN rmdir /tmp/feature || true
