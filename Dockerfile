# Any base with python3 (3.11 or later) and its venv module will do, on amd64 or arm64.
# The default is the newest Python for which every dependency has a wheel, built with PGO and LTO.
ARG BASE=python:3.14-slim

# The default base comes with no bytecode.
FROM $BASE AS compiled
COPY image/compile.py /opt/
RUN python3 /opt/compile.py "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"

# A stage of its own, so that only a change of dependencies installs them again.
FROM compiled AS requirements
COPY pyproject.toml /
RUN python3 -c 'import tomllib; print(*tomllib.load(open("/pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' >/requirements.txt

FROM compiled AS dependencies
COPY --from=requirements /requirements.txt /
COPY constraints.txt /
RUN python3 -m venv /opt/tools \
    && python3 -m venv --without-pip /opt/vk \
    && /opt/tools/bin/pip install --quiet --no-cache-dir --constraint /constraints.txt hatchling \
    && /opt/tools/bin/pip --python /opt/vk/bin/python install --quiet --no-cache-dir --no-compile \
        --constraint /constraints.txt --requirement /requirements.txt \
    && python3 /opt/compile.py /opt/vk/lib/python*/site-packages

FROM dependencies AS program
COPY . /source
RUN cd /source \
    && /opt/tools/bin/hatchling build --target wheel \
    && /opt/tools/bin/pip --python /opt/vk/bin/python install --quiet --no-deps --no-index \
        --no-compile --no-warn-script-location --root /program dist/*.whl \
    && python3 /opt/compile.py /program/opt/vk/lib/python*/site-packages

FROM compiled
# Without these, glibc returns and refetches the streams' buffers all the time.
ENV MALLOC_TRIM_THRESHOLD_=33554432 MALLOC_MMAP_THRESHOLD_=4194304 PATH=/opt/vk/bin:$PATH
USER 65532:65532
ENTRYPOINT ["vk"]
COPY --from=dependencies /opt/vk /opt/vk
COPY --from=program /program/opt/vk /opt/vk
