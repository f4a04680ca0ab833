ARG BASE
FROM $BASE AS build
ARG TARGETOS
ARG TARGETARCH
WORKDIR /src
RUN --mount=type=cache,target=/go/pkg/mod --mount=type=bind,target=/src \
    GOOS=$TARGETOS GOARCH=$TARGETARCH go build -o /out/app ./cmd

FROM $BASE
COPY --from=build /out/app /usr/local/bin/
CMD ["true"]
