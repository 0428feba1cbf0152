{{- define "sglang-spec.releaseSelector" -}}
app.kubernetes.io/name: sglang-spec
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "sglang-spec.labels" -}}
{{ include "sglang-spec.releaseSelector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{/* Takes (list $ server). */}}
{{- define "sglang-spec.selector" -}}
{{ include "sglang-spec.releaseSelector" (first .) }}
sglang-spec/server: {{ (last .).name | quote }}
{{- end }}

{{/* Takes (list $ server). */}}
{{- define "sglang-spec.serverLabels" -}}
{{ include "sglang-spec.labels" (first .) }}
app.kubernetes.io/component: {{ (last .).role }}
sglang-spec/server: {{ (last .).name | quote }}
{{- end }}

{{/* Takes (list $ moreLabels). */}}
{{- define "sglang-spec.labelsWith" -}}
{{ merge (include "sglang-spec.labels" (first .) | fromYaml) (last .) | toYaml }}
{{- end }}

{{/* Takes (list $ server). */}}
{{- define "sglang-spec.image" -}}
{{- $image := (last .).image -}}
image: {{ printf "%s:%s" $image.repository ($image.tag | default (first .).Chart.AppVersion) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{/*
SGLANG_SPEC_API_KEY, and a variable for one more key. Takes (list $ "admin") or (list $ "router").
`sglang-spec doctor` reads the same variables, so it works inside any server's pod as it stands.
*/}}
{{- define "sglang-spec.keyVariables" -}}
{{- $secret := (first .).Values.httpKeys.secret | default (printf "%s-keys" (first .).Release.Name) -}}
{{- range list "api" (last .) }}
- name: SGLANG_SPEC_{{ upper . }}_KEY
  valueFrom:
    secretKeyRef: {name: {{ quote $secret }}, key: {{ . }}-key}
{{- end }}
{{- end }}

{{/*
The entries of a container's `env`. Takes (list presets server). A preset that the server sets itself is
left out, because Helm 4 cannot apply a container that names a variable twice.
*/}}
{{- define "sglang-spec.variables" -}}
{{- $presets := first . }}{{ $own := (last .).env | default list }}
{{- range $own }}{{ $_ := unset $presets .name }}{{ end }}
{{- range $name, $value := $presets }}
- {name: {{ $name }}, value: {{ quote $value }}}
{{- end }}
{{- range $own }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* A container's argument that Kubernetes will not expand: it reads $$ as $. */}}
{{- define "sglang-spec.literal" -}}
{{ replace "$" "$$" . | toJson }}
{{- end }}

{{/* The data of this release's Secret `<release>-<suffix>` as it is now, in JSON. Takes (list $ suffix). */}}
{{- define "sglang-spec.storedSecret" -}}
{{- $release := (first .).Release }}
{{- (lookup "v1" "Secret" $release.Namespace (printf "%s-%s" $release.Name (last .))).data | default dict | toJson }}
{{- end }}
