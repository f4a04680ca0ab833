ARG BASE
FROM --platform=linux/x86_64 $BASE AS environment
ENV TZ=Etc/UTC
COPY ./scripts/install.sh /root/setup_env.sh
RUN sed -i -e 's/\r$//' /root/setup_env.sh
RUN /bin/sh -c ". /root/setup_env.sh"
WORKDIR /testbed/
RUN echo "conda activate testbed" > /root/.bashrc

FROM environment
COPY src/ /testbed/
RUN pip install -e .
