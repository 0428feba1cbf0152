{{/* A server's container. Takes (list $ server). */}}
{{- define "sglang-spec.container" -}}
{{- $root := first . }}{{ $server := last . }}{{ $values := $root.Values -}}
name: sglang
{{ include "sglang-spec.image" . }}
command: [python3, -m, sglang.launch_server]
args:
  - {{ include "sglang-spec.literal" (printf "--model-path=%s" $server.model) }}
  - --host=0.0.0.0
  - --port={{ int $values.ports.http }}
  - --enable-metrics
  - --speculative-algorithm=SPECTRE
  - --spectre-role={{ $server.role }}
  - --spectre-token-file=/etc/sglang-spec/token
  {{- if eq $server.role "target" }}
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
  {{- end }}
  {{- if $values.httpKeys.enabled }}
  - --api-key=$(SGLANG_SPEC_API_KEY)
  - --admin-api-key=$(SGLANG_SPEC_ADMIN_KEY)
  {{- end }}
  {{- range $server.args }}
  - {{ include "sglang-spec.literal" . }}
  {{- end }}
env:
  - {name: HOME, value: /home/sglang}
  - {name: HF_HOME, value: /cache/huggingface}
  - {name: XDG_CACHE_HOME, value: /cache}
  {{- /* Otherwise each probe generates a token, and a drafter takes it for a user to make way for. */}}
  - {name: SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION, value: "false"}
  {{- if $values.httpKeys.enabled }}
  {{- include "sglang-spec.keyVariables" $root | nindent 2 }}
  {{- end }}
  {{- with $values.huggingFaceSecret }}
  - name: HF_TOKEN
    valueFrom:
      secretKeyRef: {name: {{ quote . }}, key: token}
  {{- end }}
  {{- with $server.env }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
ports:
  - {name: http, containerPort: {{ int $values.ports.http }}}
  {{- if eq $server.role "draft" }}
  - {name: link, containerPort: {{ int $values.ports.link }}}
  {{- end }}
{{- /* Neither path asks after a drafter: a target without one is only slower. */}}
startupProbe:
  httpGet: {path: /ready, port: http}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: {{ div (add (int $server.startupSeconds) 4) 5 }}
readinessProbe:
  httpGet: {path: /ready, port: http}
  periodSeconds: 5
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: /health, port: http}
  periodSeconds: 20
  timeoutSeconds: 10
  failureThreshold: 6
lifecycle:
  preStop:
    exec:
      command: [sleep, "{{ int $server.drain.delaySeconds }}"]
resources: {{ toJson $server.resources }}
securityContext: {{ toJson $server.securityContext }}
volumeMounts:
  - {name: link, mountPath: /etc/sglang-spec, readOnly: true}
  - {name: cache, mountPath: /cache}
  - {name: home, mountPath: /home/sglang}
  - {name: tmp, mountPath: /tmp}
  - {name: shm, mountPath: /dev/shm}
  {{- with $server.volumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}
