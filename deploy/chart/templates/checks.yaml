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
  {{- if not (and (.Values.router.image).repository ((.Values.router.headers).image).repository) }}
    {{- fail "The router has no image. If this is `helm upgrade --reuse-values`, use --reset-then-reuse-values instead." }}
  {{- else if not .Values.targets }}
    {{- fail "The router needs `targets` to send requests to." }}
  {{- else if has "router" $seen }}
    {{- fail "Rename \"router\": with `router.enabled`, that is the router's name." }}
  {{- else if has (int .Values.ports.http) (list 29000 29001) }}
    {{- fail "Choose another `ports.http`: the router uses 29000 and 29001." }}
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
  {{- if and (eq .role "target") (not (or .drafters $hasHead (eq (toString .remote) "never"))) }}
    {{- fail (printf "The target %q has no drafter: give `drafters`, `externalDrafters`, `remote: never`, or --spectre-dspark-path in its `args`." .name) }}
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

{{- $trainings := include "sglang-spec.trainings" . | fromJsonArray }}
{{- $private := list }}
{{- range $servers }}
  {{- if eq (toString .remote) "never" }}{{ $private = append $private .name }}{{ end }}
{{- end }}
{{- range $trainings }}
  {{- $cannot := printf "The drafter %q cannot learn from %q" .drafter.name .target }}
  {{- if not (has .target .drafter.targets) }}
    {{- fail (printf "%s, which is not a target of this release that uses it." $cannot) }}
  {{- else if has .target $private }}
    {{- fail (printf "%s: with `remote: never`, none of its requests may be trained on." $cannot) }}
  {{- else if regexMatch "(^| )--(dp|dp-size|data-parallel-size)[= ]([2-9]|1[0-9])" (join " " .drafter.args) }}
    {{- fail (printf "%s: with --dp-size, SGLang loads no adapter while it runs. Use `replicas` instead." $cannot) }}
  {{- else if not (or .drafter.autoscaling.enabled (int .drafter.replicas) .suspend) }}
    {{- fail (printf "%s while it has no replicas: set the training's `suspend`." $cannot) }}
  {{- else if eq .logsClaim .drafter.adapters.claim }}
    {{- fail (printf "%s with one claim for logs and adapters: the drafter could read requests that were kept from it." $cannot) }}
  {{- else if gt (len .fullname) 52 }}
    {{- fail (printf "Shorten the names in %q: a CronJob's may have 52 characters." .fullname) }}
  {{- else if has (printf "%s-pods" .drafter.name) $seen }}
    {{- fail (printf "Rename \"%s-pods\": the training of %q finds its pods by that name." .drafter.name .drafter.name) }}
  {{- end }}
{{- end }}

{{- range $drafter := $servers }}
  {{- if and (or (.adapters).given (.adapters).learnt) (not $.Values.httpKeys.enabled) }}
    {{- fail (printf "The drafter %q cannot have adapters without `httpKeys.enabled`: anyone could load one and read what it has learnt." .name) }}
  {{- end }}
  {{- $known := concat (list "") (.targets | default list) }}
  {{- range $.Values.guests }}{{ $known = append $known .name }}{{ end }}
  {{- range $target, $_ := (.adapters).given }}
    {{- /* Tokens of one's own may have any names. */}}
    {{- if not (or (has $target $known) $.Values.link.tokenSecret) }}
      {{- fail (printf "The drafter %q has an adapter for %q, which is none of its targets or guests." $drafter.name $target) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- range $workload := concat (include "sglang-spec.workloads" . | fromJsonArray) $trainings }}
  {{- $ours := "model|model-path|host|port|speculative-algorithm|(admin-)?api-key|spectre-(role|remote|listen|drafters|zmq-addr|zmq-port|token-file|tls-cert|tls-key|tls-ca|insecure)" }}
  {{- if .spansNodes }}
    {{- $ours = print $ours "|nnodes|node-rank|dist-init-addr|nccl-init-addr" }}
  {{- else if .adapters }}
    {{- $ours = print $ours "|enable-lora|lora-paths|lora-target-modules|max-lora-rank|max-loras-per-batch|spectre-draft-adapter" }}
  {{- else if eq .role "training" }}
    {{- $ours = "model|draft-model|prompts|output|cache|target-url|drafter-url|identity|rank|modules|go-on" }}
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
