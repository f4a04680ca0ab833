ARG BASE
FROM $BASE
ENV PYTHONUNBUFFERED 1
WORKDIR /usr/src/app
COPY requirements*.txt ./
RUN pip install --no-cache-dir -r requirements.txt
COPY src .
EXPOSE 8000
CMD python -m main --port "${PORT:-8000}"
