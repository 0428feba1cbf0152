{{- /* What a schema cannot say. This file makes no object. */}}
{{- $servers := include "sglang-spec.servers" . | fromJsonArray }}
{{- if not $servers }}
  {{- fail "Give `targets` or `drafters`: examples/ has values to start from." }}
{{- end }}
{{- if not (regexMatch "^[a-z][a-z0-9-]{0,36}$" .Release.Name) }}
  {{- fail "The release's name starts its Services' names: use up to 37 of a-z, 0-9 and -, a letter first." }}
{{- end }}
{{- if eq (int .Values.ports.http) (int .Values.ports.link) }}
  {{- fail "`ports.http` and `ports.link` must differ." }}
{{- end }}
{{- if and .Values.modelCache.create .Values.modelCache.existingClaim }}
  {{- fail "Give `modelCache.create` or `modelCache.existingClaim`, not both." }}
{{- end }}

{{- $seen := list }}
{{- range concat .Values.targets .Values.drafters .Values.externalDrafters .Values.guests }}
  {{- if has .name $seen }}
    {{- fail (printf "The name %q is used twice: targets, drafters and guests each need their own." .name) }}
  {{- end }}
  {{- $seen = append $seen .name }}
{{- end }}

{{- if (.Values.router).enabled }}
  {{- if not (.Values.router.image).repository }}
    {{- fail "The router has no image. If this is `helm upgrade --reuse-values`, use --reset-then-reuse-values instead." }}
  {{- else if not .Values.targets }}
    {{- fail "The router needs `targets` to send requests to." }}
  {{- else if has "router" $seen }}
    {{- fail "Rename \"router\": with `router.enabled`, that is the router's name." }}
  {{- else if eq (int .Values.ports.http) 29000 }}
    {{- fail "Choose another `ports.http`: the router has its metrics on 29000." }}
  {{- end }}
{{- end }}

{{- range .Values.externalDrafters }}
  {{- if and .ca (or $.Values.link.tlsSecret (hasPrefix "zmq" .url)) }}
    {{- fail (printf "Remove `ca` from the drafter %q: zmq:// uses none, and with `link.tlsSecret` it belongs in that Secret's ca.crt." .name) }}
  {{- else if and (hasPrefix "grpc" .url) (not .ca) (not $.Values.link.tlsSecret) }}
    {{- fail (printf "The drafter %q is at grpc://, so it needs `ca`: the authority that signed its certificate." .name) }}
  {{- end }}
{{- end }}

{{- range $servers }}
  {{- if hasSuffix "-link" .name }}
    {{- fail (printf "Rename %q: names that end in -link are those of drafters' headless Services." .name) }}
  {{- end }}
  {{- $hasHead := regexMatch "(^| )--spectre-dspark-path[= ]" (join " " .args) }}
  {{- if and (eq .role "target") (not (or .drafters $hasHead)) }}
    {{- fail (printf "The target %q has no drafter: give `drafters`, `externalDrafters`, or --spectre-dspark-path in its `args`." .name) }}
  {{- end }}
  {{- if and (eq .role "draft") (not (or .targets $.Values.guests $.Values.link.tokenSecret)) }}
    {{- fail (printf "Nobody may use the drafter %q: list it in a target's `drafters`, or give `guests`." .name) }}
  {{- end }}
  {{- if gt (int .autoscaling.minReplicas) (int .autoscaling.maxReplicas) }}
    {{- fail (printf "The `autoscaling.minReplicas` of %q is above its `maxReplicas`." .name) }}
  {{- end }}
  {{- if and .autoscaling.metrics (.autoscaling.keda).prometheusUrl }}
    {{- fail (printf "Give %q `autoscaling.metrics` or `autoscaling.keda.prometheusUrl`, not both." .name) }}
  {{- end }}
  {{- if .spansNodes }}
    {{- /* A StatefulSet's name has up to 52 characters, and the controller adds a replica's number. */}}
    {{- if gt (len .controller.name) 48 }}
      {{- fail (printf "Shorten %q or the release's name: for a target with `nodes`, they may have 41 characters together." .name) }}
    {{- else if has (printf "%s-nodes" .name) $seen }}
      {{- fail (printf "Rename \"%s-nodes\": the nodes of %q find each other by that name." .name .name) }}
    {{- else if eq (int $.Values.ports.http) 20000 }}
      {{- fail (printf "Choose another `ports.http`: the nodes of %q meet on 20000." .name) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- range $workload := include "sglang-spec.workloads" . | fromJsonArray }}
  {{- $ours := "model|model-path|host|port|speculative-algorithm|(admin-)?api-key|spectre-(role|listen|drafters|zmq-addr|zmq-port|token-file|tls-cert|tls-key|tls-ca|insecure)" }}
  {{- if .spansNodes }}
    {{- $ours = print $ours "|nnodes|node-rank|dist-init-addr|nccl-init-addr" }}
  {{- else if eq .role "router" }}
    {{- $ours = "host|port|api-key|prometheus-(host|port)|selector|service-discovery(-port|-namespace)?" }}
  {{- end }}
  {{- range .args }}
    {{- if regexMatch "^--[a-z0-9-]+ " . }}
      {{- fail (printf "Split %q in the `args` of %q: each item is one word." . $workload.name) }}
    {{- end }}
    {{- with regexFind (printf "^--(%s)(=|$)" $ours) . }}
      {{- fail (printf "Remove %s from the `args` of %q: the chart sets it from other values." (trimSuffix "=" .) $workload.name) }}
    {{- end }}
  {{- end }}
{{- end }}
