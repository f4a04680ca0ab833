ARG BASE
FROM $BASE

# The modes are written out for buildah. BusyBox's chmod takes `X` to mean the mode after `u=` has
# cleared it, where BuildKit and GNU chmod look at the file's own.
COPY --chmod=u=rwX,go=rX scripts/ /opt/scripts/
COPY --chmod=+x dotfiles/.profile /opt/profile
# buildah: COPY scripts/ /opt/scripts/
# buildah: COPY dotfiles/.profile /opt/profile
# buildah: RUN chmod 755 /opt/scripts/*.sh /opt/profile && chmod 644 /opt/scripts/settings

RUN ln -s /opt/scripts/entrypoint.sh /entrypoint.sh
CMD ["echo", "serving"]
ENTRYPOINT ["/entrypoint.sh"]
