{{- if not .Values.link.tlsSecret }}
{{- $days := int .Values.link.certificateDays }}
{{- $stored := include "sglang-spec.storedSecret" (list $ "authority") | fromJson }}
{{- $data := dict }}
{{- $trusted := list }}

{{- if and .Values.drafters (eq .Values.link.transport "grpc") }}
{{- /* The authority's key is kept, though no pod mounts it, to sign for drafters that are added later. */}}
{{- $authority := "" }}
{{- if get $stored "ca.key" }}
  {{- $authority = buildCustomCert (get $stored "ca.crt") (get $stored "ca.key") }}
{{- else }}
  {{- $authority = genCA (printf "sglang-spec %s" .Release.Name) $days }}
{{- end }}
{{- $data = dict "ca.crt" (b64enc $authority.Cert) "ca.key" (b64enc $authority.Key) }}
{{- $trusted = list $authority.Cert }}

{{- range .Values.drafters }}
{{- $pair := include "sglang-spec.storedSecret" (list $ (printf "%s-tls" .name)) | fromJson }}
{{- if ne (get $pair "ca.crt") (get $data "ca.crt") }}
  {{- $host := include "sglang-spec.linkHost" (list $ .name) }}
  {{- $new := genSignedCert .name nil (list $host) $days $authority }}
  {{- $pair = dict "tls.crt" (b64enc $new.Cert) "tls.key" (b64enc $new.Key) "ca.crt" (get $data "ca.crt") }}
{{- end }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ $.Release.Name }}-{{ .name }}-tls
  labels: {{- include "sglang-spec.labels" $ | nindent 4 }}
data: {{ toJson $pair }}
{{- end }}
{{- end }}

{{- range .Values.externalDrafters }}
  {{- with .ca }}{{ $trusted = append $trusted . }}{{ end }}
{{- end }}
{{- if $trusted }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ .Release.Name }}-authority
  labels: {{- include "sglang-spec.labels" . | nindent 4 }}
data: {{ set $data "trusted.crt" (join "\n" $trusted | b64enc) | toJson }}
{{- end }}
{{- end }}
