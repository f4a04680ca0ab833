ARG BASE
FROM $BASE

# The base has ENV PYTHON_VERSION=3.13. buildah prefers that to a later ARG, and BuildKit does not.
ARG PYTHON_VERSION=3.11.9
RUN uv python install "$PYTHON_VERSION"
ENV APP_SITE=/opt/python${PYTHON_VERSION%.*} APP_TAG=cp${PYTHON_VERSION//./}
# buildah: RUN PYTHON_VERSION=3.11.9 uv python install 3.11.9
# buildah: ENV APP_SITE=/opt/python3.11 APP_TAG=cp3119
