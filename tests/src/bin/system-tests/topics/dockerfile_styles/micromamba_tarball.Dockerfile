ARG BASE
FROM $BASE
ARG USERNAME=app
ADD dist/tool.tar.bz2 /opt/micromamba/
RUN mkdir -p /opt/conda && chown -R $USERNAME: /opt/conda && chmod 2775 /opt/conda
USER $USERNAME
COPY --chown=$USERNAME:$USERNAME environment.yml /opt/conda/env.yaml
RUN conda install --yes --file /opt/conda/env.yaml
