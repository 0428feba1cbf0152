# A pair on the CPU, with Prometheus and Grafana:
#
#   SPECTRE_TOKEN=$(openssl rand -hex 32) docker compose -f deploy/compose/compose.yaml up --build
#
# Ports are published on loopback only, because nothing here asks for a password.
name: sglang-spec

x-server: &server
  build:
    context: ../..
    dockerfile: deploy/docker/cpu.Dockerfile
  user: "10001:10001"
  cap_drop: [ALL]
  init: true
  shm_size: 2gb
  stop_grace_period: 2m
  environment:
    HF_HOME: /cache/huggingface
    XDG_CACHE_HOME: /cache
    SGLANG_CACHE_DIR: /cache/kernels
    SGLANG_JIT_CACHE_DIR: /cache/kernels/jit
  secrets: [token]
  volumes: [cache:/cache]
  healthcheck:
    test:
      - CMD
      - python3
      - -c
      - import urllib.request; urllib.request.urlopen("http://127.0.0.1:30000/ready")
    interval: 10s
    start_period: 30m

services:
  # It does not depend on the drafter, without which it is only slower.
  target:
    <<: *server
    command:
      - python3
      - -m
      - sglang.launch_server
      - --model-path=${TARGET_MODEL:-HuggingFaceTB/SmolLM2-1.7B-Instruct}
      - --host=0.0.0.0
      - --enable-metrics
      - --speculative-algorithm=SPECTRE
      - --spectre-role=target
      - --spectre-drafters=zmq://drafter:30009
      - --spectre-token-file=/run/secrets/token
    # Each server starts a thread for each core of its quota. With no quota they would contend.
    cpus: ${TARGET_CPUS:-1}
    ports: ["127.0.0.1:30000:30000"]

  drafter:
    <<: *server
    command:
      - python3
      - -m
      - sglang.launch_server
      - --model-path=${DRAFT_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --host=0.0.0.0
      - --enable-metrics
      - --speculative-algorithm=SPECTRE
      - --spectre-role=draft
      - --spectre-listen=zmq://0.0.0.0:30009
      - --spectre-token-file=/run/secrets/token
    cpus: ${DRAFT_CPUS:-1}
    ports: ["127.0.0.1:30001:30000"]

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../chart/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:11.6.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/sglang-spec-target.json
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/sglang-spec.yaml:ro
      - ../chart/files/dashboards:/etc/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]

secrets:
  token:
    environment: SPECTRE_TOKEN

volumes:
  cache:
