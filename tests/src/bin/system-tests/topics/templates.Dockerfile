# syntax=docker/dockerfile:1
ARG BASE=template://base

from ${BASE} as maker
ARG WORD=unset
copy parts/ /parts/
RUN set -e; \
    # A comment inside a continuation.
    mkdir /out; \
    cat /parts/* > /out/joined; echo "made with $WORD" | tee /out/word
RUN <<SCRIPT
#!/usr/bin/env python3
open("/out/sum", "w").write(str(sum(range(101))))
SCRIPT

FROM ${BASE}
LABEL org.example.note="accepted, and passed over"
EXPOSE 8000
ENV GREETING="hello there" \
    PATH=/srv/app/bin:$PATH
RUN mkdir -m 777 /run/app && (sleep 1000 &)
USER user
WORKDIR /srv/app
COPY --from=maker --chown=user /out/ ./
COPY --chmod=755 <<'EOF' bin/greet
#!/bin/sh
echo "$GREETING"
EOF
COPY page.txt .
CMD echo >> /run/app/starts && exec python3 -m http.server --bind 127.0.0.1 8000
