# From the repository's root:
#   docker build -f examples/Dockerfile -t cpulaunch-example .
#   docker run --rm -p 8000:8000 --cpuset-cpus 0-3 --memory 1g cpulaunch-example
ARG BASE_IMAGE=python:3.12-slim

# The libraries behind --hide-other-cpus and --mirror need a C compiler, which stays in this stage.
FROM ${BASE_IMAGE} AS build
RUN command -v cc || (apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev)
COPY pyproject.toml README.md LICENSE /src/
COPY cpulaunch /src/cpulaunch
RUN python3 -m pip wheel --no-cache-dir --no-deps --wheel-dir /wheels /src

FROM ${BASE_IMAGE}

# numactl keeps each worker's memory on its own NUMA node. Without it, the workers are still pinned.
# HAProxy is for CPULAUNCH_BALANCE=requests.
RUN (command -v numactl && command -v haproxy) || (apt-get update \
    && apt-get install -y --no-install-recommends numactl haproxy && rm -rf /var/lib/apt/lists/*)

COPY --from=build /wheels /wheels
RUN python3 -m pip install --no-cache-dir "$(echo /wheels/*.whl)[example]"
COPY examples/serve.py /app/

WORKDIR /app
USER 65532:65532
# Any launch option works as CPULAUNCH_<OPTION>, here or with `docker run -e`.
# A worker gets traffic once it has answered CPULAUNCH_REQUEST, so make that a request which uses your model.
ENV CPULAUNCH_NINSTANCES=auto \
    CPULAUNCH_LISTEN=0.0.0.0:8000 \
    CPULAUNCH_RESTART=on-failure \
    CPULAUNCH_HEALTH=/ \
    CPULAUNCH_REQUEST="GET /embed?text=hello" \
    CPULAUNCH_METRICS=0.0.0.0:9100
EXPOSE 8000 9100
# Healthy while every worker serves. Give a large model a longer start period.
HEALTHCHECK --interval=10s --timeout=10s --start-period=60s CMD ["cpulaunch", "status"]
ENTRYPOINT ["cpulaunch", "--"]
CMD ["python3", "serve.py"]
