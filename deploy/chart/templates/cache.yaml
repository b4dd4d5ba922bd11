{{- with .Values.cache }}
{{- if and .size .existingClaim }}
{{- fail "cache has both a size and an existingClaim; give one" }}
{{- else if .size -}}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "plimsoll.metadata" (list $ "cache") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: {{ toJson .accessModes }}
  {{- with .storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ quote .size }}
{{- end }}
{{- end }}
