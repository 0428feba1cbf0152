{{- range include "sglang-spec.workloads" . | fromJsonArray }}
{{- $both := list $ . }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .fullname }}
  labels: {{- include "sglang-spec.serverLabels" $both | nindent 4 }}
  {{- with .service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .service.type }}
  selector: {{- include "sglang-spec.selector" $both | nindent 4 }}
    {{- if .spansNodes }}
    sglang-spec/node-rank: "0"
    {{- end }}
  ports:
    {{- if eq .role "router" }}
    {{- /* The ServiceMonitor looks for /metrics on every port that is named `http`. */}}
    - {name: http-api, port: {{ int $.Values.ports.http }}, targetPort: http}
    - {name: metrics, port: {{ int .metricsPort }}, targetPort: metrics}
    {{- else }}
    - {name: http, port: {{ int $.Values.ports.http }}, targetPort: http}
    {{- end }}
{{- if eq .role "draft" }}
---
{{- /* Headless, because a request's draft state is in one pod: a target must reach each by itself. */}}
apiVersion: v1
kind: Service
metadata:
  name: {{ .fullname }}-link
  labels: {{- include "sglang-spec.serverLabels" $both | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "sglang-spec.selector" $both | nindent 4 }}
  ports:
    - {name: link, port: {{ int $.Values.ports.link }}, targetPort: link, appProtocol: tcp}
{{- end }}
{{- end }}
