# Each replica of the large model spans two nodes, behind a router. It needs the LeaderWorkerSet
# controller, KEDA, the Prometheus Operator and a ReadWriteMany storage class.
defaults:
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  autoscaling:
    enabled: true
    keda: {prometheusUrl: "http://prometheus-operated.monitoring.svc:9090"}

targets:
  - name: chat
    model: Qwen/Qwen3-235B-A22B
    nodes: 2
    # The size is that of all nodes together, and the resources are each node's.
    args: [--tp-size, "8"]
    sharedMemory: 32Gi
    resources:
      requests: {cpu: 16, memory: 256Gi}
      limits: {nvidia.com/gpu: 4}

drafters:
  - name: small
    model: Qwen/Qwen3-0.6B
    autoscaling: {requestsPerPod: 128}
    resources:
      requests: {cpu: 4, memory: 16Gi}
      limits: {nvidia.com/gpu: 1}

router:
  enabled: true

modelCache:
  create: true

monitoring:
  serviceMonitor: {enabled: true}
