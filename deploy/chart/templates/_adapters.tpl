{{/*
A drafter's `adapters` with their defaults, in JSON. It also gets the folders that are `given` and
those in which adapters are `learnt`, each by target. Takes the drafter.
*/}}
{{- define "sglang-spec.adapters" -}}
{{- $adapters := merge (deepCopy .adapters) (dict "rank" 32 "modules" (list "o_proj" "down_proj")) }}
{{- $given := dict }}
{{- range $adapters.use }}
  {{- if hasKey $given (.target | default "") }}
    {{- fail (printf "The drafter %q has two entries of `adapters.use` for the same target." $.name) }}
  {{- end }}
  {{- $_ := set $given (.target | default "") (printf "/adapters/%s" .folder) }}
{{- end }}
{{- /* An adapter of another model or size would stop the launch, so each kind has its own folder. */}}
{{- $kind := list .model (int $adapters.rank) (sortAlpha $adapters.modules) | toJson | sha256sum | trunc 8 }}
{{- $learnt := dict }}
{{- range $adapters.training }}
  {{- if hasKey $learnt .target }}
    {{- fail (printf "The drafter %q has two entries of `adapters.training` for the same target." $.name) }}
  {{- end }}
  {{- $_ := set $learnt .target (printf "/adapters/learnt/%s/%s-%s" $.fullname .target $kind) }}
{{- end }}
{{- $_ := set $adapters "given" $given }}
{{- set $adapters "learnt" $learnt | toJson }}
{{- end }}

{{/* The flags of a drafter that has `adapters`, which this takes. */}}
{{- define "sglang-spec.adapterFlags" -}}
- --enable-lora
- --max-lora-rank={{ int .rank }}
- --lora-target-modules
{{- range .modules }}
- {{ . }}
{{- end }}
{{- /* One more than may draft, for the base weights. */}}
- --max-loras-per-batch={{ concat (keys .given) (keys .learnt) | uniq | len | max 1 | add1 }}
{{- /* With training, files/launch.py adds these. No user can select a name that begins so. */}}
{{- if and .given (not .learnt) }}
- --lora-paths
{{- $choice := list }}
{{- range $target, $folder := .given }}
{{- $name := empty $target | ternary "draft-all" (print "draft-for-" $target) }}
- {{ $name }}={{ $folder }}
{{- $choice = append $choice (printf "%s=%s" $target $name | trimPrefix "=") }}
{{- end }}
- --spectre-draft-adapter={{ join "," $choice }}
{{- end }}
{{- end }}

{{/*
Every entry of `adapters.training`, as a JSON list. Each has its drafter's settings under its own,
and the `drafter` and the target's `model`.
*/}}
{{- define "sglang-spec.trainings" -}}
{{- $servers := include "sglang-spec.servers" . | fromJsonArray }}
{{- $models := dict }}
{{- range $servers }}{{ $_ := set $models .name .model }}{{ end }}
{{- $trainings := list }}
{{- range $drafter := $servers }}
{{- range (.adapters).training }}
  {{- $defaults := dict "schedule" "0 3 * * *" "logFiles" "*.log*" "logMegabytes" 200 "timeoutSeconds" 43200 "suspend" false }}
  {{- $training := merge $defaults (omit $drafter "args" "adapters" "affinity" "topologySpreadConstraints") }}
  {{- range $key, $value := . }}{{ $_ := set $training $key $value }}{{ end }}
  {{- $_ := set $training "role" "training" }}
  {{- $_ := set $training "drafter" $drafter }}
  {{- $_ := set $training "model" (get $models .target) }}
  {{- /* No server's name has a dot, so no Service selects its pods. */}}
  {{- $_ := set $training "name" (printf "%s.%s" $drafter.name .target) }}
  {{- $_ := set $training "fullname" (printf "%s-learns-%s" $drafter.fullname .target) }}
  {{- $_ := set $training "hasLink" false }}
  {{- $trainings = append $trainings $training }}
{{- end }}
{{- end }}
{{- toJson $trainings }}
{{- end }}

{{/* A training's container. Takes (list $ training). */}}
{{- define "sglang-spec.trainingContainer" -}}
{{- $root := first . }}{{ $training := last . }}{{ $drafter := $training.drafter }}
{{- $namespace := $root.Release.Namespace }}{{ $port := int $root.Values.ports.http }}
{{- $plan := pick $training "target" "logMegabytes" "startupSeconds" }}
{{- $plan = merge $plan (dict "runs" (get $drafter.adapters.learnt $training.target) "logs" "/training-logs" "files" $training.logFiles) }}
{{- $plan = merge $plan (dict "ready" $drafter.host "all" (printf "%s-pods.%s.svc" $drafter.fullname $namespace) "port" $port) -}}
name: train
{{ include "sglang-spec.image" . }}
command: [python3, -u, -c, {{ $root.Files.Get "files/train.py" | toJson }}, {{ include "sglang-spec.literal" (toJson $plan) }}]
args:
  - train
  - drafter
  - {{ include "sglang-spec.literal" (printf "--model=%s" $training.model) }}
  - {{ include "sglang-spec.literal" (printf "--draft-model=%s" $drafter.model) }}
  {{- /* With too few answers in the logs, the command would otherwise launch the large model. */}}
  - --target-url=http://{{ $root.Release.Name }}-{{ $training.target }}.{{ $namespace }}.svc:{{ $port }}
  - --identity={{ $training.target }}
  - --rank={{ int $drafter.adapters.rank }}
  - --modules={{ join "," $drafter.adapters.modules }}
  - --go-on
  {{- range $training.args }}
  - {{ include "sglang-spec.literal" . }}
  {{- end }}
{{ include "sglang-spec.environment" . }}
volumeMounts: {{- include "sglang-spec.volumeMounts" . | nindent 2 }}
{{- end }}
