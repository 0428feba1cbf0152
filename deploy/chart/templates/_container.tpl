{{/* A server's container. Takes (list $ server), with `isWorker` set for a node beyond the first. */}}
{{- define "sglang-spec.container" -}}
{{- $root := first . }}{{ $server := last . }}{{ $values := $root.Values -}}
name: sglang
{{ include "sglang-spec.image" . }}
{{- if ($server.adapters).learnt }}
command: [python3, -I, -S, -c, {{ $root.Files.Get "files/launch.py" | toJson }}, {{ pick $server.adapters "given" "learnt" | toJson | toJson }}]
{{- else }}
command: [python3, -m, sglang.launch_server]
{{- end }}
args:
  - {{ include "sglang-spec.literal" (printf "--model-path=%s" $server.model) }}
  - --host=0.0.0.0
  - --port={{ int $values.ports.http }}
  - --enable-metrics
  - --speculative-algorithm=SPECTRE
  - --spectre-role={{ $server.role }}
  {{- if $server.hasLink }}
  - --spectre-token-file=/etc/sglang-spec/token
  {{- end }}
  {{- if eq $server.role "target" }}
  {{- /* Our router's pod passes every opt-out on. A target doubts that unless it is given this flag. */}}
  {{- with $server.remote | default (and ($values.router).enabled "always") }}
  - --spectre-remote={{ . }}
  {{- end }}
  {{- with $server.urls }}
  - {{ include "sglang-spec.literal" (printf "--spectre-drafters=%s" .) }}
  {{- end }}
  {{- if $server.needsCa }}
  - --spectre-tls-ca=/etc/sglang-spec/ca.crt
  {{- end }}
  {{- else }}
  - --spectre-listen={{ $server.transport }}://0.0.0.0:{{ int $values.ports.link }}
  {{- if eq $server.transport "grpc" }}
  - --spectre-tls-cert=/etc/sglang-spec/tls.crt
  - --spectre-tls-key=/etc/sglang-spec/tls.key
  {{- end }}
  {{- with $server.adapters }}
  {{- include "sglang-spec.adapterFlags" . | nindent 2 }}
  {{- end }}
  {{- end }}
  {{- if $server.spansNodes }}
  - --nnodes={{ int $server.nodes }}
  - --node-rank=$(LWS_WORKER_INDEX)
  - --dist-init-addr=$(LWS_LEADER_ADDRESS):20000
  {{- end }}
  {{- if $values.httpKeys.enabled }}
  - --api-key=$(SGLANG_SPEC_API_KEY)
  - --admin-api-key=$(SGLANG_SPEC_ADMIN_KEY)
  {{- end }}
  {{- range $server.args }}
  - {{ include "sglang-spec.literal" . }}
  {{- end }}
{{ include "sglang-spec.environment" . }}
ports:
  - {name: http, containerPort: {{ int $values.ports.http }}}
  {{- if eq $server.role "draft" }}
  - {name: link, containerPort: {{ int $values.ports.link }}}
  {{- end }}
{{- /* No probe asks after a drafter: a target without one is only slower. A worker has no /ready. */}}
{{- $ready := empty $server.isWorker | ternary "/ready" "/health" }}
startupProbe:
  httpGet: {path: {{ $ready }}, port: http}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: {{ div (add (int $server.startupSeconds) 4) 5 }}
readinessProbe:
  httpGet: {path: {{ $ready }}, port: http}
  periodSeconds: 5
  timeoutSeconds: 5
livenessProbe:
  exec:
    command: [python3, -I, -S, -c, {{ $root.Files.Get "files/liveness.py" | toJson }}, "{{ int $values.ports.http }}"]
  periodSeconds: 20
  {{- /* SGLang waits 20 s for the token of a health check. */}}
  timeoutSeconds: 30
  failureThreshold: 6
volumeMounts: {{- include "sglang-spec.volumeMounts" . | nindent 2 }}
{{- end }}

{{/* The `env` and `envFrom` of a server or a training. Takes (list $ workload). */}}
{{- define "sglang-spec.environment" -}}
{{- $root := first . }}{{ $server := last . }}{{ $values := $root.Values }}
{{- /* Each server has its own folder, because SGLang also keeps facts about the GPUs there. */}}
{{- $kernels := printf "/cache/kernels/%s" $server.fullname }}
{{- $presets := dict "HOME" "/home/sglang" "HF_HOME" "/cache/huggingface" "XDG_CACHE_HOME" "/cache" }}
{{- $_ := set $presets "SGLANG_CACHE_DIR" $kernels }}
{{- $_ := set $presets "SGLANG_JIT_CACHE_DIR" (printf "%s/jit" $kernels) }}
{{- /* Otherwise each /health generates a token, and a drafter takes it for a user to make way for. */}}
{{- $_ := set $presets "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION" "false" -}}
env:
  {{- if $values.httpKeys.enabled }}
  {{- include "sglang-spec.keyVariables" (list $root "admin") | trim | nindent 2 }}
  {{- end }}
  {{- with $values.huggingFaceSecret }}
  - name: HF_TOKEN
    valueFrom:
      secretKeyRef: {name: {{ quote . }}, key: token}
  {{- end }}
  {{- include "sglang-spec.variables" (list $presets $server) | trim | nindent 2 }}
{{- with $server.envFrom }}
envFrom: {{ toJson . }}
{{- end }}
{{- end }}
