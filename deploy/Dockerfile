# From the top of the repository: docker build -f deploy/Dockerfile -t rdma-dra .

FROM debian:trixie-slim AS python
# The root file system is read-only in a pod, so whatever is not compiled here is compiled at every
# start. Debian leaves that to the package `python3` for most of the standard library.
# `-OO` leaves out docstrings, which would take 3 MiB of each agent's memory.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ibverbs-providers libibumad3 libpython3-stdlib libudev1 python3-minimal \
    && find /usr/lib/python3.* -name '*.pyc' -delete \
    && python3 -B -OO -m compileall -q -j 0 -x '/(_pyrepl|pydoc_data|test)/' /usr/lib/python3.* \
    && rm -rf /var/lib/apt/lists/* /var/cache/debconf/*-old /var/log/apt /var/log/dpkg.log

FROM python AS builder
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        python3-pip python3-setuptools
ENV PIP_BREAK_SYSTEM_PACKAGES=1 PIP_IGNORE_INSTALLED=1 PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore
WORKDIR /src

# The driver sends plain JSON, so it loads none of the generated APIs and models of `kubernetes`,
# which are 110 MB. Each CEL extension that it does not load is 5 to 8 MB.
# `unchecked-hash` keeps bytecode valid whatever a copy between stages does to timestamps.
FROM builder AS dependencies
COPY requirements/runtime.txt .
RUN pip install --root /out --no-deps --no-compile --only-binary :all: -r runtime.txt \
    && cd /out/usr/local/lib/python3.*/dist-packages \
    && rm -r kubernetes/aio cel_expr_python/ext/ext_encoders.* cel_expr_python/ext/ext_lists.* \
        cel_expr_python/ext/ext_math.* cel_expr_python/ext/ext_proto.* \
    && find kubernetes/client/api kubernetes/client/models -type f ! -name __init__.py -delete \
    && python3 -OO -m compileall -q -j 0 -s /out -p / --invalidation-mode unchecked-hash /out/usr/local/lib

FROM builder AS source
COPY LICENSE README.md pyproject.toml ./
COPY dra_driver dra_driver
RUN pip install --root /out --no-deps --no-compile --no-build-isolation . \
    && python3 -OO -m compileall -q -s /out -p / --invalidation-mode unchecked-hash /out/usr/local/lib

FROM python
ENV PYTHONOPTIMIZE=2
COPY --from=dependencies /out /
# Last, so that a change to the source replaces only this small layer.
COPY --from=source /out /
RUN --mount=type=bind,source=deploy,target=/mnt python3 -B /mnt/check_imports.py
ENTRYPOINT ["rdma-dra"]
