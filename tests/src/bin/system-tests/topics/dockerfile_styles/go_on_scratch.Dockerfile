ARG BASE
FROM --platform=linux/amd64 $BASE AS build
WORKDIR /src
COPY go.mod go.su[m] ./
RUN go mod download
COPY src/ ./
RUN CGO_ENABLED=0 go build -o /out/server .
# The comparison needs a shell, and the directories in which Coppice puts its own files.
RUN mkdir /rootfs && cp -a /bin /lib /lib64 /etc /usr /tmp /root /var /rootfs/

FROM scratch
COPY --from=build /rootfs /
COPY --from=build /out/server /server
USER 65532:65532
WORKDIR /
ENTRYPOINT ["/bin/echo", "/server"]
