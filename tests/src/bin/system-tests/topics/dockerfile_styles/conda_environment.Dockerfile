ARG BASE
FROM $BASE
ENV CONDA_DIR=/opt/conda
ENV PATH=$CONDA_DIR/bin:$PATH
COPY environment.yml /tmp/environment.yml
RUN conda env create -f /tmp/environment.yml && conda clean --all --yes && rm /tmp/environment.yml
SHELL ["/bin/env", "CONDA_DEFAULT_ENV=science", "/bin/sh", "-c"]
RUN pip install pandas
ENTRYPOINT ["/bin/env", "CONDA_DEFAULT_ENV=science"]
CMD ["jupyter", "lab"]
