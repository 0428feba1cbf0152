{{- $servers := include "sglang-spec.servers" . | fromJsonArray }}
{{- with first $servers }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ $.Release.Name }}-doctor
  labels:
    {{- include "sglang-spec.labels" $ | nindent 4 }}
    app.kubernetes.io/component: test
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  enableServiceLinks: false
  securityContext: {{ toJson .podSecurityContext }}
  {{- /* Placed like a server, on a node that is likely to have the image already. */}}
  imagePullSecrets: {{ toJson .imagePullSecrets }}
  nodeSelector: {{ toJson .nodeSelector }}
  tolerations: {{ toJson .tolerations }}
  containers:
    - name: doctor
      {{- include "sglang-spec.image" (list $ .) | nindent 6 }}
      command: [sglang-spec, doctor, --skip-install]
      args:
        {{- range $servers }}
        {{- if or .autoscaling.enabled (int .replicas) }}
        - --url=http://{{ .fullname }}.{{ $.Release.Namespace }}.svc:{{ int $.Values.ports.http }}
        {{- end }}
        {{- end }}
      {{- if $.Values.httpKeys.enabled }}
      env: {{- include "sglang-spec.keyVariables" (list $ "admin") | trim | nindent 8 }}
      {{- end }}
      resources:
        requests: {cpu: 100m, memory: 256Mi}
        limits: {memory: 1Gi}
      securityContext: {{ toJson .securityContext }}
{{- end }}
