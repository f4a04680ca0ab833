ARG BASE
FROM $BASE
COPY requirements.txt /tmp/
RUN --mount=type=secret,id=token,required=true \
    --mount=type=secret,id=netrc,target=/root/.netrc \
    pip install -r /tmp/requirements.txt "$(md5sum </run/secrets/token)" "$(ls -A /root)"
