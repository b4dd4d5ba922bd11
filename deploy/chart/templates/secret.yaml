{{- $data := dict }}
{{- range .Values.secrets }}
{{- if and . .value }}
{{- if hasKey $data .key }}{{ fail (printf "two of secrets have the key %s" .key) }}{{ end }}
{{- $_ := set $data .key (b64enc .value) }}
{{- end }}
{{- end }}
{{- with $data -}}
apiVersion: v1
kind: Secret
metadata:
  {{- include "plimsoll.metadata" (list $ "secrets") | nindent 2 }}
data: {{ toJson . }}
{{- end }}
