ARG BASE
FROM $BASE

COPY --chmod=u=rwX,go=rX scripts/ /opt/scripts/
COPY --chmod=+x dotfiles/.profile /opt/profile
# buildah: COPY scripts/ /opt/scripts/
# buildah: COPY dotfiles/.profile /opt/profile
# buildah: RUN chmod -R u=rwX,go=rX /opt/scripts && chmod a+x /opt/profile

RUN ln -s /opt/scripts/entrypoint.sh /entrypoint.sh
CMD ["echo", "serving"]
ENTRYPOINT ["/entrypoint.sh"]
