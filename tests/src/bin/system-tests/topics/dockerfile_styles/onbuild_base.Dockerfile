ARG BASE
FROM $BASE AS framework
WORKDIR /srv
ONBUILD COPY requirements.txt .
ONBUILD RUN pip install -r requirements.txt
ONBUILD ENV APP_READY=yes

FROM framework
RUN echo "$APP_READY" >ready
