ARG BASE
FROM $BASE AS build
WORKDIR /site
COPY ["package.json", "src/read me.txt", "./"]
RUN ["npm", "ci"]

FROM $BASE
COPY --from=0 /site/*.txt /site/node_modules /usr/share/www/
STOPSIGNAL SIGQUIT
CMD ["httpd", "-f", "-p", "8080", "-h", "/usr/share/www"]
