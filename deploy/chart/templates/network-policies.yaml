{{- if .Values.networkPolicy.enabled }}
{{- $trainings := include "sglang-spec.trainings" . | fromJsonArray }}
{{- range $workload := include "sglang-spec.workloads" . | fromJsonArray }}
{{- $both := list $ . }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .fullname }}
  labels: {{- include "sglang-spec.serverLabels" $both | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "sglang-spec.selector" $both | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: {{ int $.Values.ports.http }}
        {{- with .metricsPort }}
        - port: {{ int . }}
        {{- end }}
      {{- $isRouted := and (eq .role "target") ($.Values.router).enabled }}
      {{- with $.Values.networkPolicy.httpFrom }}
      from:
        {{- toYaml . | nindent 8 }}
        - podSelector:
            matchLabels:
              {{- include "sglang-spec.releaseSelector" $ | nindent 14 }}
              app.kubernetes.io/component: test
        {{- range $trainings }}
        {{- if has $workload.name (list .target .drafter.name) }}
        - podSelector:
            matchLabels: {{- include "sglang-spec.selector" (list $ .) | nindent 14 }}
        {{- end }}
        {{- end }}
        {{- if $isRouted }}
        - podSelector:
            matchLabels: {{- include "sglang-spec.selector" (list $ (dict "name" "router")) | nindent 14 }}
        {{- end }}
      {{- end }}
    {{- if .spansNodes }}
    {{- /* The ranks choose their own ports. */}}
    - from:
        - podSelector:
            matchLabels: {{- include "sglang-spec.selector" $both | nindent 14 }}
    {{- end }}
    {{- /* A rule with an empty `from` would admit everyone. */}}
    {{- if and (eq .role "draft") (or .targets $.Values.guests) }}
    - ports:
        - port: {{ int $.Values.ports.link }}
      from:
        {{- range .targets }}
        - podSelector:
            matchLabels: {{- include "sglang-spec.selector" (list $ (dict "name" .)) | nindent 14 }}
        {{- end }}
        {{- range $.Values.guests }}
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: {{ quote .namespace }}
        {{- end }}
    {{- end }}
{{- end }}
{{- end }}
