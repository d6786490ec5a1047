# The slim package, for `watch` beside the cameras. See docs/deployment.md.
FROM python:3.11-slim AS build
# The other extras are zmq, tflite and openvino, as in "watch,openvino".
ARG EXTRAS=watch
WORKDIR /source
COPY LICENSE ./
COPY slim slim
COPY src src
RUN python -m venv --without-pip /opt/patchcanary \
    && pip --python /opt/patchcanary/bin/python install --no-cache-dir "./slim[${EXTRAS}]"

FROM python:3.11-slim
COPY --from=build /opt/patchcanary /opt/patchcanary
RUN useradd --uid 1000 --create-home --home-dir /data patchcanary
ENV PATH="/opt/patchcanary/bin:${PATH}"
USER 1000
WORKDIR /data
VOLUME /data
EXPOSE 8080
# /health fails unless every camera sees and is checked in time. It must not go through a proxy.
HEALTHCHECK --interval=30s --timeout=5s --start-period=2m \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8080); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["patchcanary"]
CMD ["watch", "/config/cameras.toml", "--json", "--out", "/data/patchcanary-watch", "--web-host", "0.0.0.0", "--web-port", "8080"]
