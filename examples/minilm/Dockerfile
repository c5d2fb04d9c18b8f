# From the repository's root:
#   docker build -f examples/minilm/Dockerfile -t minilm .
#   docker run --rm -p 8000:8000 --cpuset-cpus 0-1 --memory 1g minilm
ARG BASE_IMAGE=python:3.12-slim
FROM ${BASE_IMAGE}

# In a project of your own, add cpulaunch to requirements.txt in place of /src.
COPY pyproject.toml README.md LICENSE /src/
COPY cpulaunch /src/cpulaunch
WORKDIR /app
COPY examples/minilm/requirements.txt ./
RUN python3 -m pip install --no-cache-dir /src --requirement requirements.txt

# The model is downloaded into the image, so that a container starts without the network.
ENV HF_HOME=/app/models
COPY examples/minilm/model.py ./
RUN python3 -c "import model"
COPY examples/minilm/serve.py examples/minilm/one.json ./

USER 65532:65532
EXPOSE 8000 9100
HEALTHCHECK --interval=10s --timeout=10s --start-period=60s CMD ["cpulaunch", "status"]
# A flag would win over its variable. As variables, these can be changed with `docker run -e`.
ENV CPULAUNCH_NINSTANCES=auto \
    CPULAUNCH_LISTEN=:8000 \
    CPULAUNCH_RESTART=on-failure \
    CPULAUNCH_HEALTH=/health \
    CPULAUNCH_REQUEST="POST /embed" \
    CPULAUNCH_BODY=one.json \
    CPULAUNCH_METRICS=:9100
ENTRYPOINT ["cpulaunch", "--"]
CMD ["python3", "serve.py"]
