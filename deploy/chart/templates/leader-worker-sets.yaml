{{- range include "sglang-spec.servers" . | fromJsonArray }}
{{- if .spansNodes }}
---
apiVersion: {{ .controller.apiVersion }}
kind: LeaderWorkerSet
metadata:
  name: {{ .controller.name }}
  labels: {{- include "sglang-spec.serverLabels" (list $ .) | nindent 4 }}
spec:
  {{- if not .autoscaling.enabled }}
  replicas: {{ int .replicas }}
  {{- end }}
  {{- /* `strategy` is a Deployment's. Left to itself, this kind would stop a replica first. */}}
  {{- $limits := mergeOverwrite (dict "maxSurge" 1 "maxUnavailable" 0) (.strategy.rollingUpdate | default dict) }}
  {{- if eq (toString .strategy.type) "Recreate" }}
  {{- $limits = dict "maxSurge" 0 "maxUnavailable" "100%" }}
  {{- end }}
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {{ toJson $limits }}
  leaderWorkerTemplate:
    size: {{ int .nodes }}
    {{- /* A rank cannot rejoin the others. */}}
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate: {{- include "sglang-spec.pod" (list $ .) | nindent 6 }}
    workerTemplate: {{- include "sglang-spec.pod" (list $ (set . "isWorker" true)) | nindent 6 }}
{{- end }}
{{- end }}
