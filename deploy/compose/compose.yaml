# A pair on the CPU, with Prometheus and Grafana:
#
#   docker compose -f deploy/compose/compose.yaml up --build
#
# Ports are published on loopback only, because nothing here asks for a password.
name: sglang-spec

x-image: &image
  build:
    context: ../..
    dockerfile: deploy/docker/cpu.Dockerfile
  user: "10001:10001"
  cap_drop: [ALL]

x-server: &server
  <<: *image
  depends_on:
    credentials: {condition: service_completed_successfully}
  init: true
  shm_size: 2gb
  stop_grace_period: 2m
  environment:
    HF_HOME: /cache/huggingface
    XDG_CACHE_HOME: /cache
    SGLANG_CACHE_DIR: /cache/kernels
    SGLANG_JIT_CACHE_DIR: /cache/kernels/jit
  healthcheck:
    test:
      - CMD
      - python3
      - -c
      - import urllib.request; urllib.request.urlopen("http://127.0.0.1:30000/ready")
    interval: 10s
    start_period: 30m

services:
  # Makes the token and the drafter's certificate if they are missing, and exits. The certificate
  # signs itself, so there is no authority's key to keep.
  credentials:
    <<: *image
    network_mode: none
    command:
      - sh
      - -ec
      - |
        umask 077
        cd /link
        test -s shared/token || openssl rand -hex 32 > shared/token
        test -s shared/tls.crt && test -s private/tls.key ||
          openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 3650 \
            -subj /CN=drafter -addext subjectAltName=DNS:drafter \
            -addext basicConstraints=critical,CA:FALSE -keyout private/tls.key -out shared/tls.crt
    volumes: [link-shared:/link/shared, link-private:/link/private]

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
      - --spectre-drafters=grpc://drafter:30009
      - --spectre-token-file=/link/shared/token
      - --spectre-tls-ca=/link/shared/tls.crt
    volumes: [cache:/cache, link-shared:/link/shared:ro]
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
      - --spectre-listen=grpc://0.0.0.0:30009
      - --spectre-token-file=/link/shared/token
      - --spectre-tls-cert=/link/shared/tls.crt
      - --spectre-tls-key=/link/private/tls.key
    volumes: [cache:/cache, link-shared:/link/shared:ro, link-private:/link/private:ro]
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

volumes:
  cache:
  link-shared:
  link-private:
