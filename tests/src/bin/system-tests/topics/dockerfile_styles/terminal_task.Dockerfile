ARG BASE
FROM $BASE
WORKDIR /app

COPY <<EOF /app/task.txt
Find the largest file in ${APP_DIR:-/data}.
EOF
RUN <<'SCRIPT'
#!/bin/sh
mkdir /data
for size in 1 2 3; do seq "${size}00" >"/data/$size"; done
SCRIPT
# buildah: RUN echo 'Find the largest file in /data.' >/app/task.txt
# buildah: RUN mkdir /data; for size in 1 2 3; do seq "${size}00" >"/data/$size"; done
