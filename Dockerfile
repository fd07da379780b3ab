# Any base with python3 (3.11 or later) and its venv module will do, on amd64 or arm64.
ARG BASE=python:3.11-slim

# A stage of its own, so that only a change of dependencies installs them again.
FROM $BASE AS requirements
COPY pyproject.toml /
RUN python3 -c 'import tomllib; print(*tomllib.load(open("/pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' >/requirements.txt

FROM $BASE AS dependencies
COPY --from=requirements /requirements.txt /
COPY constraints.txt /
# The root filesystem is read-only at run time, so compile now.
RUN python3 -m venv /opt/tools \
    && python3 -m venv --without-pip /opt/vk \
    && /opt/tools/bin/pip install --quiet --no-cache-dir --constraint /constraints.txt hatchling \
    && /opt/tools/bin/pip --python /opt/vk/bin/python install --quiet --no-cache-dir --no-compile \
        --constraint /constraints.txt --requirement /requirements.txt \
    && python3 -m compileall -q -j0 /opt/vk

FROM dependencies AS program
COPY . /source
RUN cd /source \
    && /opt/tools/bin/hatchling build --target wheel \
    && /opt/tools/bin/pip --python /opt/vk/bin/python install --quiet --no-deps --no-index \
        --no-warn-script-location --root /program dist/*.whl

FROM $BASE
# Without these, glibc returns and refetches the streams' buffers all the time.
ENV MALLOC_TRIM_THRESHOLD_=33554432 MALLOC_MMAP_THRESHOLD_=4194304 PATH=/opt/vk/bin:$PATH
USER 65532:65532
ENTRYPOINT ["vk"]
COPY --from=dependencies /opt/vk /opt/vk
COPY --from=program /program/opt/vk /opt/vk
