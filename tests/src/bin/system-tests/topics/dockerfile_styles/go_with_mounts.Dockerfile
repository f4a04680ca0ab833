ARG BASE

# BuildKit applies .dockerignore to a mounted context, and buildah 1.28 only to a COPY. So buildah
# mounts a copy.
# buildah: FROM scratch AS copied
# buildah: COPY . /files

FROM $BASE AS build
ARG TARGETOS
ARG TARGETARCH
WORKDIR /src

RUN --mount=type=cache,target=/go/pkg/mod --mount=type=bind,target=/src \
    GOOS=$TARGETOS GOARCH=$TARGETARCH go build -o /out/app ./cmd
# buildah: RUN --mount=type=cache,target=/go/pkg/mod \
# buildah:     --mount=type=bind,from=copied,source=/files,target=/src \
# buildah:     GOOS=$TARGETOS GOARCH=$TARGETARCH go build -o /out/app ./cmd

FROM $BASE
COPY --from=build /out/app /usr/local/bin/
CMD ["true"]
