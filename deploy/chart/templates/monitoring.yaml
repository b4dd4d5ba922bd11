{{- define "plimsoll.monitoringMetadata" -}}
{{- $metadata := include "plimsoll.metadata" (list (first .) "monitoring") | fromYaml }}
{{- merge (dict "labels" (deepCopy ((last .).labels | default dict))) $metadata | toJson }}
{{- end }}

{{- with .Values.serviceMonitor }}
{{- if .enabled }}
{{- $key := include "plimsoll.secret" (list $ "metricsKey") }}
{{- if and (include "plimsoll.secret" (list $ "apiKeys")) (not $key) }}
{{- fail "/metrics needs a key when there are API keys; set secrets.metricsKey to one of them" }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{ include "plimsoll.monitoringMetadata" (list $ .) }}
spec:
  selector:
    matchLabels:
      {{- include "plimsoll.selector" (list $ "scheduler") | nindent 6 }}
  # So the job is called plimsoll, whatever the release is.
  jobLabel: app.kubernetes.io/name
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .interval }}
      {{- with $key }}
      authorization:
        credentials: {{ . }}
      {{- end }}
      {{- if $.Values.scheduler.tlsSecret }}
      scheme: https
      tlsConfig: {{ toJson .tlsConfig }}
      {{- end }}
{{- end }}
{{- end }}

{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{ include "plimsoll.monitoringMetadata" (list . .Values.prometheusRule) }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}

{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{ include "plimsoll.monitoringMetadata" (list . .Values.dashboard) }}
data:
  plimsoll.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
