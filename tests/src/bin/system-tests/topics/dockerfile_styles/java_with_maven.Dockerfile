ARG BASE
FROM $BASE AS build
WORKDIR /workspace
COPY src src
RUN --mount=type=cache,target=/root/.m2 mvn package -o target/app-1.0.jar

FROM $BASE
ARG JAR=/workspace/target/*.jar
COPY --from=build ${JAR} app.jar
VOLUME /tmp
ENTRYPOINT ["java","-jar","/app.jar"]
