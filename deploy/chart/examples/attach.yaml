# A target only. Its drafter is a Deployment in the namespace `search` that has deploy/overlay.
# Give helm that drafter's certificate as well: --set-file 'externalDrafters[0].ca=tls.crt'
targets:
  - name: chat
    model: Qwen/Qwen3-32B
    resources:
      limits: {nvidia.com/gpu: 1}

externalDrafters:
  - name: search
    url: grpc://sglang-spec-drafters.search.svc:30009
