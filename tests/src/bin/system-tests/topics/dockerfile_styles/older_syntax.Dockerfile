# escape=`
ARG BASE
from $BASE
maintainer A Maintainer <maintainer@example.test>
env APP_TITLE a title with spaces
workdir /srv
workdir site
add src/main.py main.py
add dist/notes.txt.gz ./
run pip install one `
    two
cmd echo "$APP_TITLE"
