{{- /* Tells an upgrade which transport to keep. It is no Secret, since those are deleted to rotate them. */}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-link
  labels: {{- include "sglang-spec.labels" . | nindent 4 }}
data:
  transport: {{ include "sglang-spec.transport" . }}
