{{/* The volumes of a server or a training. Takes (list $ workload). */}}
{{- define "sglang-spec.volumes" -}}
{{- $root := first . }}{{ $server := last . }}
{{- $link := $root.Values.link }}{{ $cache := $root.Values.modelCache }}{{ $release := $root.Release.Name }}
{{- if $server.hasLink }}
- name: link
  projected:
    defaultMode: 0440
    sources:
      - secret:
          name: {{ $link.tokenSecret | default (printf "%s-tokens" $release) | quote }}
          items:
            - key: {{ $server.name }}.{{ eq $server.role "target" | ternary "token" "tokens" }}
              path: token
      {{- if $server.needsCa }}
      - secret:
          name: {{ $link.tlsSecret | default (printf "%s-authority" $release) | quote }}
          items:
            - {key: {{ empty $link.tlsSecret | ternary "trusted.crt" "ca.crt" }}, path: ca.crt}
      {{- else if and (eq $server.role "draft") (eq $server.transport "grpc") }}
      - secret:
          name: {{ $link.tlsSecret | default (printf "%s-tls" $server.fullname) | quote }}
          items:
            - {key: tls.crt, path: tls.crt}
            - {key: tls.key, path: tls.key}
      {{- end }}
{{- end }}
- name: cache
  {{- if or $cache.create $cache.existingClaim }}
  persistentVolumeClaim:
    claimName: {{ $cache.existingClaim | default (printf "%s-cache" $release) | quote }}
  {{- else }}
  emptyDir: {}
  {{- end }}
- {name: home, emptyDir: {}}
- {name: tmp, emptyDir: {}}
- name: shm
  emptyDir: {medium: Memory, sizeLimit: {{ quote $server.sharedMemory }}}
{{- with ($server.drafter | default $server).adapters }}
- name: adapters
  persistentVolumeClaim: {claimName: {{ quote .claim }}}
{{- end }}
{{- with $server.logsClaim }}
- name: training-logs
  persistentVolumeClaim: {claimName: {{ quote . }}, readOnly: true}
{{- end }}
{{- with $server.volumes }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* Where its container has them. Takes (list $ workload). */}}
{{- define "sglang-spec.volumeMounts" -}}
{{- $server := last . -}}
{{- if $server.hasLink -}}
- {name: link, mountPath: /etc/sglang-spec, readOnly: true}
{{ end -}}
- {name: cache, mountPath: /cache}
- {name: home, mountPath: /home/sglang}
- {name: tmp, mountPath: /tmp}
- {name: shm, mountPath: /dev/shm}
{{- if eq $server.role "training" }}
- {name: adapters, mountPath: /adapters}
- {name: training-logs, mountPath: /training-logs, readOnly: true}
{{- else if $server.adapters }}
- {name: adapters, mountPath: /adapters, readOnly: true}
{{- end }}
{{- with $server.volumeMounts }}
{{ toYaml . }}
{{- end }}
{{- end }}
