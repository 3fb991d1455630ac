# From the repository's root:  docker build --file deploy/Dockerfile --tag sandlot .
ARG PYTHON=python:3.12-slim

FROM ${PYTHON} AS build
ARG EXTRAS=http,postgres,kubernetes,telemetry
WORKDIR /source
COPY pyproject.toml requirements-dev.txt README.md LICENSE ./
COPY server server
COPY clients/python clients/python
COPY deploy deploy
# The versions that the tests ran with.
RUN python -m venv /opt/sandlot \
    && /opt/sandlot/bin/pip install --no-cache-dir --constraint requirements-dev.txt ".[${EXTRAS}]"

FROM ${PYTHON}
# git takes the checkpoints, and tini reaps what agents leave behind.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends git tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home --home-dir /var/lib/sandlot sandlot \
    && install --directory --owner sandlot --group sandlot /workspaces
COPY --from=build /opt/sandlot /opt/sandlot
ENV PATH=/opt/sandlot/bin:$PATH \
    HOME=/var/lib/sandlot \
    SANDLOT_DATA_DIR=/var/lib/sandlot/data \
    SANDLOT_AGENTS_DIR=/var/lib/sandlot/agents \
    SANDLOT_LISTEN=0.0.0.0:7460 \
    SANDLOT_HTTP=0.0.0.0:7461
USER 10001:10001
WORKDIR /var/lib/sandlot
VOLUME /var/lib/sandlot
EXPOSE 7460 7461
ENTRYPOINT ["tini", "--", "sandlot"]
CMD ["serve"]
