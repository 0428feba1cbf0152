{{- range include "sglang-spec.workloads" . | fromJsonArray }}
{{- if not .spansNodes }}
{{- $both := list $ . }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .fullname }}
  labels: {{- include "sglang-spec.serverLabels" $both | nindent 4 }}
spec:
  {{- if not (.autoscaling).enabled }}
  replicas: {{ int .replicas }}
  {{- end }}
  {{- with .strategy }}
  strategy: {{ toJson . }}
  {{- end }}
  progressDeadlineSeconds: {{ add (int .startupSeconds) 600 }}
  selector:
    matchLabels: {{- include "sglang-spec.selector" $both | nindent 6 }}
  template: {{- include "sglang-spec.pod" $both | nindent 4 }}
{{- end }}
{{- end }}
