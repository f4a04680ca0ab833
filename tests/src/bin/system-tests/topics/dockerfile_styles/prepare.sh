# shellcheck shell=bash
# Makes the image `base`, the directory `context` and the secret `token`, with the functions of
# `images.sh`.
umask 022
busybox_root root
mkdir -p root/{root/.cache,go/pkg,usr/local/{bin,cargo},var/{cache,lib},opt}
install -d -m 1777 root/tmp root/var/log/steps
install tool.sh root/usr/local/bin/tool
for name in apt-get cargo conda go mvn npm npx pip uv; do
    ln -s tool "root/usr/local/bin/$name"
done
printf '%s\n' 'FROM scratch' 'COPY root /' 'ENV PATH=/usr/local/bin:/bin PYTHON_VERSION=3.13' \
    'WORKDIR /' 'CMD ["/bin/true"]' >base.Dockerfile
buildah bud -q --format docker -f base.Dockerfile --tag base .
echo sesame >token

mkdir -p context/{src,scripts,dotfiles,dist,packages/{api,web},node_modules} tool/bin
for name in pyproject.toml uv.lock requirements{,-dev}.txt environment.yml go.mod Cargo.{toml,lock} \
    package{,-lock}.json src/{main.py,'read me.txt',debug.log} dotfiles/.profile \
    packages/{api,web}/{package.json,index.js,README.md} node_modules/stale; do
    echo "$name" >"context/$name"
done
ln -s main.py context/src/link
printf '%s\n' node_modules '**/*.log' >context/.dockerignore
printf '%s\n' '#!/bin/sh' 'apt-get install git' >context/scripts/install.sh
printf '%s\n' '#!/bin/sh' 'exec "$@"' >context/scripts/entrypoint.sh
echo settings >context/scripts/settings
chmod 700 context/scripts/*.sh
chmod 600 context/scripts/settings

install -m 4755 /dev/null tool/bin/run
ln -s run tool/bin/alias
tar -C tool --owner=0 --group=0 -cf tool.tar bin
gzip <tool.tar >context/dist/tool.tar.gz
xz <tool.tar >context/dist/tool.tar.xz
busybox bzip2 <tool.tar >context/dist/tool.tar.bz2
echo 'not a tar' | gzip >context/dist/notes.txt.gz
