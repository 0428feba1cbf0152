{{/* A server's volumes. Takes (list $ server). */}}
{{- define "sglang-spec.volumes" -}}
{{- $root := first . }}{{ $server := last . }}
{{- $link := $root.Values.link }}{{ $cache := $root.Values.modelCache }}{{ $release := $root.Release.Name -}}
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
{{- with $server.volumes }}
{{ toYaml . }}
{{- end }}
{{- end }}
