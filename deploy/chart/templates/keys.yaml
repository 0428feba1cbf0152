{{- if and .Values.httpKeys.enabled (not .Values.httpKeys.secret) }}
{{- $stored := include "sglang-spec.storedSecret" (list $ "keys") | fromJson }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ .Release.Name }}-keys
  labels: {{- include "sglang-spec.labels" . | nindent 4 }}
data:
  {{- $names := list "api-key" "admin-key" }}
  {{- if (.Values.router).enabled }}{{ $names = append $names "router-key" }}{{ end }}
  {{- range $names }}
  {{ . }}: {{ get $stored . | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
{{- end }}
