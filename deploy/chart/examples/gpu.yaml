# Two replicas of a large model share the replicas of a small one. It needs a ReadWriteMany storage
# class, the Prometheus Operator, and prometheus-adapter with deploy/prometheus-adapter.yaml. The image
# is deploy/docker/gpu.Dockerfile's.
defaults:
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

targets:
  - name: chat
    model: Qwen/Qwen3-32B
    replicas: 2
    args: [--tp-size, "2"]
    sharedMemory: 16Gi
    resources:
      requests: {cpu: 8, memory: 96Gi}
      limits: {nvidia.com/gpu: 2}

drafters:
  - name: small
    model: Qwen/Qwen3-0.6B
    args: [--spectre-tenant-slowdown, "0.1"]
    autoscaling: {enabled: true, minReplicas: 2, maxReplicas: 4}
    resources:
      requests: {cpu: 4, memory: 16Gi}
      limits: {nvidia.com/gpu: 1}

modelCache:
  create: true

monitoring:
  serviceMonitor: {enabled: true}
  prometheusRule: {enabled: true}
  dashboards: {enabled: true}
