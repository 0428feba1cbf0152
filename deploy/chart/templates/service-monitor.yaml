{{- with .Values.monitoring.serviceMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $.Release.Name }}-sglang-spec
  labels: {{- include "sglang-spec.labelsWith" (list $ .labels) | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "sglang-spec.releaseSelector" $ | nindent 6 }}
  endpoints:
    - {port: http, path: /metrics, interval: {{ quote .interval }}}
    {{- if ($.Values.router).enabled }}
    - {port: metrics, path: /metrics, interval: {{ quote .interval }}}
    {{- end }}
{{- end }}
{{- end }}
