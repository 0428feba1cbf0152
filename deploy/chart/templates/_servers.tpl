{{/*
Every server, as a JSON list: its values over the defaults, with its `role`, its `fullname`, the
`controller` that runs its pods, and whether it `hasLink`.
A target also gets the `drafters` that it uses, their `urls`, and whether it `needsCa`.
A drafter also gets its `targets`, its `transport`, and the `host` that they find it at.
*/}}
{{- define "sglang-spec.servers" -}}
{{- $transport := .Values.link.transport }}
{{- $urls := dict }}
{{- range .Values.drafters }}
  {{- $host := include "sglang-spec.linkHost" (list $ .name) }}
  {{- $_ := set $urls .name (printf "%s://%s:%d" $transport $host (int $.Values.ports.link)) }}
{{- end }}
{{- range .Values.externalDrafters }}
  {{- $_ := set $urls .name .url }}
{{- end }}

{{- $targets := list }}
{{- range .Values.targets }}
  {{- $server := mergeOverwrite (deepCopy $.Values.defaults) (deepCopy .) }}
  {{- $names := .drafters | default (eq (toString .remote) "never" | ternary list (keys $urls | sortAlpha)) }}
  {{- $own := list }}
  {{- range $names }}
    {{- if not (hasKey $urls .) }}
      {{- fail (printf "The target %q names the drafter %q, which is in neither `drafters` nor `externalDrafters`." $server.name .) }}
    {{- end }}
    {{- $own = append $own (get $urls .) }}
  {{- end }}
  {{- $urlList := join "," $own }}
  {{- $targets = append $targets (merge (dict "role" "target" "drafters" $names "urls" $urlList "needsCa" (contains "grpc://" $urlList)) $server) }}
{{- end }}

{{- $drafters := list }}
{{- range .Values.drafters }}
  {{- $server := mergeOverwrite (deepCopy $.Values.defaults) (deepCopy .) }}
  {{- $users := list }}
  {{- range $targets }}
    {{- if has $server.name .drafters }}{{ $users = append $users .name }}{{ end }}
  {{- end }}
  {{- $drafters = append $drafters (merge (dict "role" "draft" "transport" $transport "targets" $users "host" (include "sglang-spec.linkHost" (list $ .name))) $server) }}
{{- end }}

{{- $servers := concat $targets $drafters }}
{{- range $servers }}
  {{- $_ := set . "fullname" (printf "%s-%s" $.Release.Name .name) }}
  {{- $_ := set . "hasLink" (or (eq .role "draft") (not (empty .drafters))) }}
  {{- if .adapters }}
    {{- $_ := set . "adapters" (include "sglang-spec.adapters" . | fromJson) }}
  {{- end }}
  {{- $_ := set . "spansNodes" (gt (int .nodes) 1) }}
  {{- $_ := set . "controller" (dict "apiVersion" "apps/v1" "kind" "Deployment" "name" .fullname) }}
  {{- if .spansNodes }}
    {{- /* It makes a headless Service of its own name, so that cannot be the name of ours. */}}
    {{- $_ := set . "controller" (dict "apiVersion" "leaderworkerset.x-k8s.io/v1" "kind" "LeaderWorkerSet" "name" (printf "%s-nodes" .fullname)) }}
  {{- end }}
{{- end }}
{{- toJson ($servers | default list) }}
{{- end }}

{{/* The servers, and the router in the form of one more. `--reuse-values` may leave no `router`. */}}
{{- define "sglang-spec.workloads" -}}
{{- $all := include "sglang-spec.servers" . | fromJsonArray }}
{{- if (.Values.router).enabled }}
  {{- $name := printf "%s-router" .Release.Name }}
  {{- $fixed := dict "name" "router" "role" "router" "fullname" $name "metricsPort" 29000 "localPort" 29001 "startupSeconds" .Values.defaults.startupSeconds }}
  {{- $account := dict "serviceAccountName" $name "automountServiceAccountToken" true }}
  {{- $shared := pick .Values.defaults "imagePullSecrets" "podSecurityContext" "securityContext" "drain" "disruptionBudget" "podLabels" }}
  {{- $all = append $all (merge $fixed $account $shared .Values.router) }}
{{- end }}
{{- toJson $all }}
{{- end }}

{{/* Takes (list $ drafterName). */}}
{{- define "sglang-spec.linkHost" -}}
{{- $release := (first .).Release }}
{{- printf "%s-%s-link.%s.svc" $release.Name (last .) $release.Namespace }}
{{- end }}
