ARG BASE
FROM $BASE AS builder
WORKDIR /app
COPY pyproject.toml uv.lock ./
RUN --mount=type=cache,id=uv,target=/root/.cache/uv,sharing=locked uv sync --no-editable

FROM $BASE
COPY --from=builder --chown=app:app /app/.venv /app/.venv
USER app
CMD ["/app/.venv/bin/serve"]
