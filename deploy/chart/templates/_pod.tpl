{{/* The template of a pod. Takes (list $ workload). */}}
{{- define "sglang-spec.pod" -}}
{{- $workload := last . }}{{ $isRouter := eq $workload.role "router" -}}
metadata:
  {{- /* No chart version here, which would restart every model at each release of the chart. */}}
  {{- $labels := set (include "sglang-spec.selector" . | fromYaml) "app.kubernetes.io/component" $workload.role }}
  {{- if and (eq $workload.role "target") (not $workload.isWorker) }}
  {{- $_ := set $labels "sglang-spec/node-rank" "0" }}
  {{- end }}
  labels: {{- merge $labels $workload.podLabels | toYaml | nindent 4 }}
  {{- with $workload.podAnnotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  {{- if eq $workload.role "training" }}
  restartPolicy: Never
  {{- end }}
  automountServiceAccountToken: {{ $workload.automountServiceAccountToken | default false }}
  {{- /* A Service named `sglang` would set SGLANG_PORT, which SGLang reads. */}}
  enableServiceLinks: false
  terminationGracePeriodSeconds: {{ add (int $workload.drain.delaySeconds) (int $workload.drain.timeoutSeconds) }}
  securityContext: {{ toJson $workload.podSecurityContext }}
  {{- range $key := list "serviceAccountName" "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" }}
  {{- with get $workload $key }}
  {{ $key }}: {{ toJson . }}
  {{- end }}
  {{- end }}
  {{- $image := include "sglang-spec.image" . | fromYaml }}
  {{- with $workload.initContainers }}
  initContainers:
    {{- range . }}
    {{- $container := dict "securityContext" $workload.securityContext }}
    {{- if not .image }}{{ $container = merge $container $image }}{{ end }}
    {{- range $key, $value := . }}{{ $_ := set $container $key $value }}{{ end }}
    - {{ toJson $container }}
    {{- end }}
  {{- end }}
  containers:
    {{- if eq $workload.role "training" }}
    - {{ include "sglang-spec.trainingContainer" . | indent 6 | trim }}
    {{- else }}
    - {{ include (ternary "sglang-spec.routerContainer" "sglang-spec.container" $isRouter) . | indent 6 | trim }}
      lifecycle:
        preStop:
          exec:
            command: [sleep, "{{ int $workload.drain.delaySeconds }}"]
    {{- end }}
      resources: {{ toJson $workload.resources }}
      securityContext: {{ toJson $workload.securityContext }}
  {{- if $isRouter }}
    - {{ include "sglang-spec.headersContainer" . | indent 6 | trim }}
  volumes: [{name: tmp, emptyDir: {}}]
  {{- else }}
  volumes: {{- include "sglang-spec.volumes" . | trim | nindent 4 }}
  {{- end }}
{{- end }}
