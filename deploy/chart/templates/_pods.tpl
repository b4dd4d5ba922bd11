{{/* What all pods share. It takes the root, and the settings of the scheduler or of a model. */}}
{{- define "plimsoll.pod" -}}
{{- $values := (first .).Values -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext: {{ toJson $values.podSecurityContext }}
{{- with $values.images.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $name, $value := pick (last .) "nodeSelector" "tolerations" "affinity" "runtimeClassName" }}
{{- if $value }}
{{ $name }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* What all containers share. It takes the root and an image's name. */}}
{{- define "plimsoll.container" -}}
{{- $images := (first .).Values.images }}
{{- $name := list (trimSuffix "/" $images.registry) (last .) | compact | join "/" -}}
image: {{ printf "%s:%s" $name ($images.tag | default (first .).Chart.AppVersion) | quote }}
imagePullPolicy: {{ $images.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end }}

{{/* A variable from one of `secrets`, if that is set. It takes the root, the secret and the variable. */}}
{{- define "plimsoll.secretVariable" -}}
{{- with include "plimsoll.secret" (initial .) }}
- name: {{ last $ }}
  valueFrom:
    secretKeyRef: {{ . }}
{{- end }}
{{- end }}

{{/* Pods read variables once, so they restart when the chart's own change. It takes the root, settings and secrets. */}}
{{- define "plimsoll.podAnnotations" -}}
{{- $values := list }}
{{- range slice . 2 }}{{ $values = append $values (get (first $).Values.secrets . | default dict).value }}{{ end }}
{{- merge (dict "checksum/secrets" (toJson $values | sha256sum)) ((index . 1).podAnnotations | default dict) | toJson }}
{{- end }}
