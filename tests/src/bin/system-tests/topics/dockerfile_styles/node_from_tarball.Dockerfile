ARG BASE
FROM $BASE
ARG VERSION
ADD dist/tool.tar.xz /opt/node-$VERSION
ADD dist/tool.tar.gz dist/notes.txt.gz /opt/extra/
RUN ln -s /opt/node-$VERSION/bin/run /usr/local/bin/run
ENV NODE_VERSION=$VERSION PATH=/opt/node-${VERSION}/bin:${PATH}
