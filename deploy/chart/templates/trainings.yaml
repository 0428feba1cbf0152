{{- range include "sglang-spec.trainings" . | fromJsonArray }}
{{- $both := list $ . }}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ .fullname }}
  labels: {{- include "sglang-spec.serverLabels" $both | nindent 4 }}
spec:
  schedule: {{ quote .schedule }}
  suspend: {{ .suspend }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 1
      activeDeadlineSeconds: {{ int .timeoutSeconds }}
      template: {{- include "sglang-spec.pod" $both | nindent 8 }}
{{- end }}

{{- range include "sglang-spec.servers" . | fromJsonArray }}
{{- if (.adapters).training }}
{{- $both := list $ . }}
---
{{- /* Tells a training about the pods that are still starting, too. */}}
apiVersion: v1
kind: Service
metadata:
  name: {{ .fullname }}-pods
  labels: {{- include "sglang-spec.serverLabels" $both | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "sglang-spec.selector" $both | nindent 4 }}
  ports:
    {{- /* The ServiceMonitor would scrape a port named `http` a second time. */}}
    - {name: http-admin, port: {{ int $.Values.ports.http }}, targetPort: http}
{{- end }}
{{- end }}
