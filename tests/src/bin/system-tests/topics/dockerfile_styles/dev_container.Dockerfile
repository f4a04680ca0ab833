ARG BASE
FROM $BASE
ARG USERNAME=vscode
ARG USER_UID=1001
ARG USER_GID=$USER_UID
RUN echo "$USERNAME:x:$USER_UID:$USER_GID::/home/$USERNAME:/bin/sh" >>/etc/passwd \
    && echo "$USERNAME:x:$USER_GID:" >>/etc/group \
    && mkdir -p /home/$USERNAME /workspaces \
    && chown $USER_UID:$USER_GID /home/$USERNAME /workspaces
COPY --chown=$USER_UID:$USER_GID dotfiles/ /home/$USERNAME/
USER $USERNAME
WORKDIR /workspaces
RUN pip install --user ruff
CMD ["sleep", "infinity"]
