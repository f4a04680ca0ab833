ARG BASE
ARG FLAVOUR=slim

FROM $BASE AS variant-slim
ENV APP_FLAVOUR=slim

FROM $BASE AS variant-gpu
COPY no-such-file /
RUN exit 1

# buildah 1.28 skips the slim stage as unused, since it ignores an ARG's default when it looks.
FROM variant-${FLAVOUR}
# buildah: FROM variant-slim

ARG FLAVOUR
ARG VERSION=0.0.0
ENV APP_RELEASE="${VERSION:+v$VERSION}-$FLAVOUR" APP_QUOTED='$VERSION "as is"'
RUN pip install "app==$VERSION"
