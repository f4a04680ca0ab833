ARG BASE
FROM $BASE
ARG DEBIAN_FRONTEND=noninteractive
ARG TZ=Europe/Oslo
ENV PLAYWRIGHT_BROWSERS_PATH=/ms-playwright LANG=C.UTF-8
RUN mkdir /ms-playwright /ms-playwright-agent && \
    cd /ms-playwright-agent && \
    # The browsers are shared, so every user may write there.
    npm install playwright && \
    npx playwright install --with-deps chromium && \
    rm -rf /ms-playwright-agent && \
    chmod -R 777 /ms-playwright
