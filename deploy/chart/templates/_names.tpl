{{/* Short enough for a Service's name to have a model's after it. */}}
{{- define "plimsoll.name" -}}
{{- $name := .Release.Name | replace "." "-" }}
{{- if not (contains "plimsoll" $name) }}{{ $name = printf "%s-plimsoll" $name }}{{ end }}
{{- if not (regexMatch "^[a-z]" $name) }}{{ $name = printf "p%s" $name }}{{ end }}
{{- if gt (len $name) 23 }}{{ $name = printf "%s-%s" (trunc 16 $name | trimSuffix "-") (sha256sum $name | trunc 6) }}{{ end }}
{{- $name }}
{{- end }}

{{/* These three take a list: the root, a component, and perhaps a model's name. */}}
{{- define "plimsoll.selector" -}}
app.kubernetes.io/name: plimsoll
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ index . 1 }}
{{- range slice . 2 }}
plimsoll/model: {{ quote . }}
{{- end }}
{{- end }}

{{- define "plimsoll.labels" -}}
{{ include "plimsoll.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "plimsoll.metadata" -}}
name: {{ include "plimsoll.name" (first .) }}{{ range slice . 2 }}-worker-{{ . }}{{ end }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "plimsoll.labels" . | nindent 2 }}
{{- end }}

{{/* The name and the key of one of `secrets`, or nothing if it is not set. It takes the root and which one. */}}
{{- define "plimsoll.secret" -}}
{{- $secret := get (first .).Values.secrets (last .) | default dict }}
{{- if and $secret.value $secret.existingSecret }}
{{- fail (printf "secrets.%s has both a value and an existingSecret; give one" (last .)) }}
{{- else if or $secret.value $secret.existingSecret }}
{{- dict "name" ($secret.existingSecret | default (include "plimsoll.name" (first .))) "key" $secret.key | toJson }}
{{- end }}
{{- end }}

{{/* Every model, with the settings of `worker` that it leaves out, by name. */}}
{{- define "plimsoll.models" -}}
{{- $all := dict }}
{{- range .Values.models }}
{{- if hasKey $all .name }}{{ fail (printf "models has the name %s twice" .name) }}{{ end }}
{{- $model := dict "servedName" .name "resources" dict "tolerations" list "autoscaling" dict }}
{{- $model = mergeOverwrite $model (deepCopy $.Values.worker) (deepCopy .) }}
{{- /* A model's own placement replaces the usual one, which a merge could only add to. */}}
{{- range $name, $value := pick . "nodeSelector" "affinity" }}{{ $_ := set $model $name $value }}{{ end }}
{{- $_ := set $all .name $model }}
{{- end }}
{{- toJson $all }}
{{- end }}
