{{- if and (or .Values.drafters .Values.externalDrafters) (not .Values.link.tokenSecret) }}
{{- $stored := include "sglang-spec.storedSecret" (list $ "tokens") | fromJson }}
{{- $tokens := dict }}
{{- $guests := list }}
{{- range .Values.guests }}{{ $guests = append $guests .name }}{{ end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ .Release.Name }}-tokens
  labels: {{- include "sglang-spec.labels" . | nindent 4 }}
data:
  {{- range concat .Values.targets .Values.guests }}
  {{- $line := get $stored (printf "%s.token" .name) | b64dec | trim | default (printf "%s %s" .name (randAlphaNum 48)) }}
  {{- $_ := set $tokens .name (printf "%s\n" $line) }}
  {{ .name }}.token: {{ get $tokens .name | b64enc | quote }}
  {{- end }}
  {{- range include "sglang-spec.servers" . | fromJsonArray }}
  {{- if eq .role "draft" }}
  {{- $lines := "" }}
  {{- range concat .targets $guests }}{{ $lines = print $lines (get $tokens .) }}{{ end }}
  {{ .name }}.tokens: {{ b64enc $lines | quote }}
  {{- end }}
  {{- end }}
{{- end }}
