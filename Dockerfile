# The image of configs/kuberay/rayjob.yaml and configs/schedules/cronjob.yaml:
#   docker build --tag sweep-orchestrator:0.1.0 .
# torch's wheels bring CUDA's libraries, and the node brings the driver.
FROM python:3.11-slim-trixie

# Triton needs gcc and torch.compile g++, tini reaps the trials' orphans, and older KubeRay probes with wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ gcc libc6-dev tini wget \
    && rm -rf /var/lib/apt/lists/*

# There is no virtual environment, because KubeRay may start a login shell, which resets PATH.
COPY pyproject.toml constraints.txt README.md /src/
COPY orchestrator /src/orchestrator
COPY trials /src/trials
RUN pip install --no-cache-dir --constraint /src/constraints.txt /src && rm -rf /src

RUN useradd --create-home --uid 1000 --user-group sweeps && install -d -o sweeps -g sweeps /sweeps
COPY --chown=1000:1000 configs /app

# Some clusters, such as GKE's, mount the driver here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin \
    PYTHONUNBUFFERED=1 \
    RAY_USAGE_STATS_ENABLED=0
USER 1000:1000
WORKDIR /app
ENTRYPOINT ["tini", "--"]
CMD ["python", "-m", "orchestrator", "--help"]
