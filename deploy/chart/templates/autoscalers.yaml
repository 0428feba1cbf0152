{{- range $server := include "sglang-spec.servers" . | fromJsonArray }}
{{- with $scaling := .autoscaling }}
{{- if .enabled }}
{{- /* Each gauge of requests, with the query that totals it. deploy/prometheus-adapter.yaml explains them. */}}
{{- $scope := printf "namespace=%q, job=%q" $.Release.Namespace $server.fullname }}
{{- $gauges := dict "sglang:num_running_reqs" (printf `sum(max by (instance, dp_rank) ({__name__=~"sglang[:_]num_running_reqs", %s}))` $scope) }}
{{- if eq $server.role "draft" }}
  {{- $_ := set $gauges "sglang_spec_drafter_requests" (printf "sum(sglang_spec_drafter_requests{%s})" $scope) }}
{{- end }}
{{- /* A new pod takes minutes to load its model, so one that has loaded is kept a while. */}}
{{- $behavior := dict "scaleDown" (dict "stabilizationWindowSeconds" 900) }}
---
metadata:
  name: {{ $server.fullname }}
  labels: {{- include "sglang-spec.serverLabels" (list $ $server) | nindent 4 }}
{{- if (.keda).prometheusUrl }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
spec:
  scaleTargetRef: {{ toJson $server.controller }}
  minReplicaCount: {{ int .minReplicas }}
  maxReplicaCount: {{ int .maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig: {behavior: {{ toJson $behavior }}}
  triggers:
    {{- range $gauges }}
    {{- $metadata := dict "serverAddress" (trimSuffix "/" $scaling.keda.prometheusUrl) "query" . "threshold" (int $scaling.requestsPerPod | toString) }}
    {{- /* Otherwise a server that Prometheus has lost would count as idle. */}}
    {{- $_ := set $metadata "ignoreNullValues" "false" }}
    - {{ mergeOverwrite (dict "type" "prometheus" "metricType" "AverageValue" "metadata" $metadata) ($scaling.keda.trigger | default dict) | toJson }}
    {{- end }}
{{- else }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
spec:
  scaleTargetRef: {{ toJson $server.controller }}
  minReplicas: {{ int .minReplicas }}
  maxReplicas: {{ int .maxReplicas }}
  behavior: {{ toJson $behavior }}
  metrics:
    {{- if .metrics }}
    {{- toYaml .metrics | nindent 4 }}
    {{- else }}
    {{- range $name, $_ := $gauges }}
    - type: Pods
      pods:
        metric: {name: {{ quote $name }}}
        target: {type: AverageValue, averageValue: "{{ int $scaling.requestsPerPod }}"}
    {{- end }}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
