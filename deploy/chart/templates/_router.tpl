{{/* The router's container. Takes (list $ router). */}}
{{- define "sglang-spec.routerContainer" -}}
{{- $root := first . }}{{ $router := last . }}{{ $values := $root.Values -}}
name: router
{{ include "sglang-spec.image" . }}
command: [python3, -m, smg.launch_router]
args:
  - --host=127.0.0.1
  - --port={{ int $router.localPort }}
  - --prometheus-host=0.0.0.0
  - --prometheus-port={{ int $router.metricsPort }}
  - --service-discovery
  - --service-discovery-namespace={{ $root.Release.Namespace }}
  - --service-discovery-port={{ int $values.ports.http }}
  - --selector
  - app.kubernetes.io/name=sglang-spec
  - app.kubernetes.io/instance={{ $root.Release.Name }}
  - sglang-spec/node-rank=0
  - --health-check-endpoint=/ready
  - --health-check-interval-secs=5
  - --shutdown-grace-period-secs={{ int $router.drain.timeoutSeconds }}
  {{- /* The targets tokenize, so the router need not reach the models' files. */}}
  - --disable-tokenizer-autoload
  {{- if $values.httpKeys.enabled }}
  - --api-key=$(SGLANG_SPEC_API_KEY)
  {{- /* Without a key of its own for that, any client could add a worker and be sent others' prompts. */}}
  - --control-plane-api-keys=operator:operator:admin:$(SGLANG_SPEC_ROUTER_KEY)
  {{- end }}
  {{- range $router.args }}
  - {{ include "sglang-spec.literal" . }}
  {{- end }}
env:
  {{- if $values.httpKeys.enabled }}
  {{- include "sglang-spec.keyVariables" (list $root "router") | trim | nindent 2 }}
  {{- end }}
  {{- include "sglang-spec.variables" (list (dict "HOME" "/tmp") $router) | trim | nindent 2 }}
ports:
  - {name: metrics, containerPort: {{ int $router.metricsPort }}}
readinessProbe:
  httpGet: {path: /readiness, port: {{ int $values.ports.http }}}
  periodSeconds: 5
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: /liveness, port: {{ int $values.ports.http }}}
  periodSeconds: 20
  timeoutSeconds: 10
  failureThreshold: 6
volumeMounts:
  - {name: tmp, mountPath: /tmp}
{{- end }}

{{/* Clients reach the router only through this one. Takes (list $ router). */}}
{{- define "sglang-spec.headersContainer" -}}
{{- $root := first . }}{{ $router := last . }}{{ $port := int $root.Values.ports.http -}}
name: headers
{{ include "sglang-spec.image" (list $root $router.headers) }}
command: [sh, -c, 'cd && printf %s "$CONFIG" >nginx.conf && exec nginx -e stderr -p . -c nginx.conf']
env:
  - {name: HOME, value: /tmp}
  - name: CONFIG
    value: {{ tpl ($root.Files.Get "files/headers.conf") (dict "port" $port "localPort" $router.localPort "Template" $root.Template) | quote }}
ports:
  - {name: http, containerPort: {{ $port }}}
lifecycle:
  preStop:
    exec:
      command: [sleep, "{{ int $router.drain.delaySeconds }}"]
resources: {{ toJson $router.headers.resources }}
securityContext: {{ toJson $router.securityContext }}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
{{- end }}
