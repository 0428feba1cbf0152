# Give this after compose.yaml, with a second -f, to run each server on a GPU of its own.
services:
  # It needs no GPU. This only spares building a second image.
  credentials:
    build:
      dockerfile: deploy/docker/gpu.Dockerfile

  target:
    build:
      dockerfile: deploy/docker/gpu.Dockerfile
    cpus: !reset null
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${TARGET_GPU:-0}"], capabilities: [gpu]}

  drafter:
    build:
      dockerfile: deploy/docker/gpu.Dockerfile
    cpus: !reset null
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${DRAFT_GPU:-1}"], capabilities: [gpu]}
