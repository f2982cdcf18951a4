# One image for the master, the workers and the jobs. Build it from the repository's root.
FROM python:3.15.1-slim-trixie

# RowMatrix's Gram matrix is faster with a native BLAS.
# Debian removes a package's old versions from its mirrors, so a pinned one would soon stop the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libopenblas0 openjdk-21-jre-headless procps \
    && rm -rf /var/lib/apt/lists/*

ARG SPARK_VERSION=4.3.0
RUN pip install --no-cache-dir "pyspark==${SPARK_VERSION}"

WORKDIR /opt/s2spark
COPY pyproject.toml README.md ./
COPY s2spark s2spark
COPY jobs jobs
# hadolint ignore=DL3013
RUN pip install --no-cache-dir ".[plot]"

# The user must be able to write to the folder that is mounted at /data. Its id may be one that the image has, such as 0.
ARG USER_ID=1000
RUN useradd --create-home --non-unique --uid "${USER_ID}" spark
USER ${USER_ID}

CMD ["s2spark", "demo"]
