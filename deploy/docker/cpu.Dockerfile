# docker build -f deploy/docker/cpu.Dockerfile -t sglang-spec-cpu:0.2.0 .
# Not the slim image: our kernels need a C++ compiler.
ARG BASE=python:3.11-bookworm
FROM ${BASE}

# A layer of its own, because it is about 11 GB and changes only with the pin.
RUN python3 -m pip install --no-cache-dir sglang==0.5.23

COPY LICENSE README.md pyproject.toml setup.py /src/
COPY python /src/python
# pip succeeds even if the kernels did not compile. The doctor does not.
RUN python3 -m pip install --no-cache-dir "/src[train]" \
    && rm -rf /src \
    && sglang-spec doctor

# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --user-group --create-home sglang \
    && install -d -o sglang -g sglang /cache /link/shared /link/private
USER 10001:10001
WORKDIR /home/sglang

EXPOSE 30000 30009
CMD ["python3", "-m", "sglang.launch_server", "--help"]
