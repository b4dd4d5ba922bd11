{{- if .Values.disruptionBudgets.enabled }}
{{- $deployments := list (list . "scheduler") }}
{{- range .Values.models }}{{ $deployments = append $deployments (list $ "worker" .name) }}{{ end }}
{{- range $deployments }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "plimsoll.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "plimsoll.selector" . | nindent 6 }}
{{- end }}
{{- end }}
