ARG BASE
FROM $BASE
WORKDIR /repo

COPY --parents package.json packages/*/package.json ./
# buildah: COPY package.json ./
# buildah: COPY packages/api/package.json packages/api/
# buildah: COPY packages/web/package.json packages/web/

RUN npm ci --workspaces

COPY --exclude=**/*.md packages packages
# buildah: COPY packages packages
# buildah: RUN rm packages/*/*.md
