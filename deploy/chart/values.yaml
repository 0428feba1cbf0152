# Servers of large models. Each has a `name`, a `model` and any key of `defaults`. It drafts with
# all of `drafters` and `externalDrafters`, unless its own `drafters` lists some by name.
# `remote` is --spectre-remote: always, on-request or never. With never it has no drafters but those
# that it lists, and needs none.
# With `nodes` above 1, each replica is that many pods, which needs the LeaderWorkerSet controller.
targets: []

# Servers of small models, which also draft. Each has a `name`, a `model` and any key of `defaults`.
# One may also have LoRA adapters to draft with. The values shown from `rank` on are the defaults.
#   adapters:
#     claim: NAME                   # holds them; ReadWriteMany if the pods may be on several nodes
#     use:
#       - {folder: PATH, target: NAME}  # a folder in the claim; with no `target`, for all targets
#     rank: 32                      # the largest that it can load, and that of a new one
#     modules: [o_proj, down_proj]  # likewise; there are also qkv_proj and gate_up_proj
#     training:                     # a CronJob for each entry
#       - target: NAME
#         logsClaim: NAME           # holds that target's logs of requests
#         logFiles: "*.log*"        # which files in it
#         logMegabytes: 200         # the most that a run reads; it takes about five times that in memory
#         schedule: "0 3 * * *"
#         suspend: false
#         timeoutSeconds: 43200
#         args: []                  # more flags for `sglang-spec train drafter`
#         affinity: {}
#         # It has the drafter's resources, env, envFrom, initContainers, volumes, volumeMounts,
#         # nodeSelector, tolerations, priorityClassName, runtimeClassName, serviceAccountName,
#         # podLabels and podAnnotations. One that is given here replaces the drafter's whole.
drafters: []

# Drafters that already run. Each has a `name`, a `url`, and for grpc:// the `ca` that signed its
# certificate, in PEM.
externalDrafters: []

# Targets of other releases that may use this one's drafters. Each has a `name` and a `namespace`.
guests: []

# A server's own value wins. Maps are merged, and lists are replaced.
defaults:
  image:
    # No image is published: build one from deploy/docker, and name it here.
    repository: sglang-spec
    tag: "" # the chart's appVersion if empty
    pullPolicy: IfNotPresent
  imagePullSecrets: []
  replicas: 1
  # More flags for sglang.launch_server, a word each. Neither a shell nor Kubernetes expands them.
  args: []
  # These replace the chart's own variables of the same name. Those of `envFrom` do not.
  env: []
  envFrom: []
  # One with no `image` or `securityContext` gets the server's. It can mount the volume `cache`.
  initContainers: []
  # An account that exists already, such as one that may read models from a bucket.
  serviceAccountName: ""
  automountServiceAccountToken: false
  resources: {}
  # The size of /dev/shm, which NCCL needs. What is used of it counts against the memory limit.
  sharedMemory: 2Gi
  # How long the download and the loading of the model may take.
  startupSeconds: 1800
  drain:
    # How long a stopping pod still takes requests, while its Services forget it.
    delaySeconds: 5
    # How long it then has to finish them.
    timeoutSeconds: 120
  disruptionBudget:
    enabled: true
    maxUnavailable: 1
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    # The mean number of requests that each replica should have.
    requestsPerPod: 16
    keda:
      # With an address, KEDA scales the server. With none, a HorizontalPodAutoscaler does, which
      # needs prometheus-adapter with the rules in deploy/prometheus-adapter.yaml.
      prometheusUrl: ""
      # Merged into each of KEDA's triggers, to give it an `authenticationRef` for example.
      trigger: {}
    # Entries of the HorizontalPodAutoscaler's `metrics`, to use instead of `requestsPerPod`.
    metrics: []
  # The default starts a new pod first, and so needs a spare GPU.
  strategy: {}
  service:
    type: ClusterIP
    annotations: {}
  podLabels: {}
  podAnnotations: {}
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile:
      type: RuntimeDefault
  securityContext:
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities:
      drop: [ALL]
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  runtimeClassName: ""
  volumes: []
  volumeMounts: []

# SGLang's router, as one address for all targets. From `defaults` it takes only the pull secrets,
# the security contexts, `drain`, `disruptionBudget` and `podLabels`.
router:
  enabled: false
  # Not the older sglang-router 0.3, which drops `custom_params` and `cache_salt` from requests.
  image:
    repository: lightseekorg/smg
    tag: 1.13.0
    pullPolicy: IfNotPresent
  # An nginx before the router, which would otherwise drop X-Spectre and X-Spectre-Salt.
  headers:
    image:
      repository: nginx
      tag: 1.31.1-alpine
      pullPolicy: IfNotPresent
    resources:
      requests: {cpu: 100m, memory: 64Mi}
  replicas: 1
  # More flags for the router, a word each.
  args: []
  env: []
  resources:
    requests: {cpu: 500m, memory: 512Mi}
  service:
    type: ClusterIP
    annotations: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

ports:
  http: 30000
  link: 30009

# Between targets and this release's drafters. Both transports are encrypted, and need a token.
link:
  # grpc or zmq. With zmq, whoever can answer at a drafter's address can stop its targets.
  transport: grpc
  # A Secret with `<target>.token` and `<drafter>.tokens` for each server. Generated if empty.
  tokenSecret: ""
  # For grpc: a Secret with `tls.crt`, `tls.key` and `ca.crt`. Generated if empty.
  tlsSecret: ""
  # How long generated certificates last.
  certificateDays: 3650

# SGLang's --api-key and --admin-api-key. Probes and /metrics need neither. With no admin key, a
# running target's drafters cannot be changed, nor its `remote` loosened.
httpKeys:
  enabled: true
  # A Secret with `api-key`, `admin-key` and, for a router, `router-key`. Generated if empty.
  secret: ""

# Downloaded models, compiled kernels and measured step costs. With no claim, they last as long as
# the pod.
modelCache:
  existingClaim: ""
  # A claim that all servers share, and that outlives the release.
  create: false
  size: 200Gi
  storageClassName: ""
  accessModes: [ReadWriteMany]

# A Secret whose `token` opens gated models.
huggingFaceSecret: ""

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may use the HTTP port; Prometheus must be one. If empty, anyone may.
  httpFrom: []

monitoring:
  # These two need the Prometheus Operator. `labels` are what its Prometheus selects by.
  serviceMonitor:
    enabled: false
    interval: 15s
    labels: {}
  prometheusRule:
    enabled: false
    labels: {}
    # Where your people can read docs/monitoring.md.
    runbookUrl: docs/monitoring.md
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboards:
    enabled: false
    labels:
      grafana_dashboard: "1"
