{{- $data := dict }}
{{- range .Values.secrets }}
{{- if .value }}{{ $_ := set $data .key (b64enc .value) }}{{ end }}
{{- end }}
{{- with $data -}}
apiVersion: v1
kind: Secret
metadata:
  {{- include "plimsoll.metadata" (list $ "secrets") | nindent 2 }}
data: {{ toJson . }}
{{- end }}
