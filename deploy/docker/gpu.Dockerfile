# docker build -f deploy/docker/gpu.Dockerfile -t sglang-spec:0.2.0 .
ARG BASE=lmsysorg/sglang:v0.5.23
FROM ${BASE}

COPY LICENSE README.md pyproject.toml setup.py /src/
COPY python /src/python
# pip must not move what SGLang's image has overridden. So this names what that image lacks:
# chardet, and the `train` extra with the one package that PEFT needs beyond SGLang's.
RUN python3 -m pip install --no-cache-dir --no-deps --break-system-packages /src \
        "chardet>=7.8" "peft>=0.22" accelerate \
    && rm -rf /src \
    && python3 -c "import sglang_spec.cli.main, sglang_spec.transport.over_grpc.listener" \
    && python3 -c "import sglang_spec.cli.train.drafter" \
    && python3 -c "from sglang_spec.srt.releases import version as v; assert v.is_supported(), f'BASE has SGLang {v.installed()}, not {v.SUPPORTED}'"

# The user is left as the base has it, so that this image can replace the base in a Deployment
# that expects root. The chart and the compose file run as this one.
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --user-group --create-home sglang \
    && install -d -o sglang -g sglang /cache /link/shared /link/private

EXPOSE 30000 30009
CMD ["python3", "-m", "sglang.launch_server", "--help"]
