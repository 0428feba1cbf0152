{{- range include "sglang-spec.workloads" . | fromJsonArray }}
{{- if .disruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .fullname }}
  labels: {{- include "sglang-spec.serverLabels" (list $ .) | nindent 4 }}
spec:
  maxUnavailable: {{ toJson .disruptionBudget.maxUnavailable }}
  {{- /* A pod that cannot load its model must not hold up a node's drain. */}}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "sglang-spec.selector" (list $ .) | nindent 6 }}
{{- end }}
{{- end }}
