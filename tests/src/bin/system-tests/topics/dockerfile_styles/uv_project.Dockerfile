ARG BASE
FROM $BASE
ENV UV_COMPILE_BYTECODE=1 UV_LINK_MODE=copy
WORKDIR /app

RUN --mount=type=cache,target=/root/.cache/uv \
    --mount=type=bind,source=uv.lock,target=uv.lock \
    --mount=type=bind,source=pyproject.toml,target=pyproject.toml \
    uv sync --locked --no-install-project
# buildah: RUN --mount=type=cache,target=/root/.cache/uv \
# buildah:     --mount=type=bind,source=uv.lock,target=/app/uv.lock \
# buildah:     --mount=type=bind,source=pyproject.toml,target=/app/pyproject.toml \
# buildah:     uv sync --locked --no-install-project

COPY . /app
RUN --mount=type=cache,target=/root/.cache/uv uv sync --locked
ENV PATH="/app/.venv/bin:$PATH"
ENTRYPOINT []
CMD ["uvicorn", "app:api", "--host", "0.0.0.0"]
