ARG BASE
FROM $BASE
ENV NODE_ENV=production
RUN mkdir -p /home/app/site && chown app:app /home/app/site
WORKDIR /home/app/site
COPY --chown=app:app package*.json ./
USER app
RUN npm ci --omit=dev
COPY --chown=app src ./src
HEALTHCHECK --interval=30s CMD wget -qO- localhost:3000 || exit 1
CMD [ "node", "src/main.js" ]
