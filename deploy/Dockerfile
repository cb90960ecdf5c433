# From the repository's root: docker build -f deploy/Dockerfile -t stoker .
ARG PYTHON_IMAGE=python:3.12-slim

FROM ${PYTHON_IMAGE} AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN python -m venv /opt/stoker
COPY . /source
# "[torch]" adds the PyTorch back end.
ARG EXTRAS=""
# An install goes on without kernels that fail to compile. An image should not.
RUN /opt/stoker/bin/pip install --no-cache-dir "/source${EXTRAS}" \
    && /opt/stoker/bin/python -c "import stoker.backends.native._kernels"

FROM ${PYTHON_IMAGE}
RUN useradd --uid 10001 --user-group --create-home stoker
COPY --from=build /opt/stoker /opt/stoker
# A container's loopback cannot be reached from outside it.
ENV PATH=/opt/stoker/bin:$PATH \
    STOKER_HOST=0.0.0.0 \
    HF_HUB_DISABLE_TELEMETRY=1 \
    PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /home/stoker
EXPOSE 8000
ENTRYPOINT ["stoker"]
CMD ["--help"]
