ARG BASE
FROM $BASE AS builder
WORKDIR /build
COPY Cargo.* ./
COPY src src
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/build/target \
    cargo build --release
RUN --mount=type=cache,target=/build/target cp target/release/app /app

FROM $BASE AS runtime
COPY --from=builder --chmod=0555 /app /usr/local/bin/app
ENV RUST_LOG=info
