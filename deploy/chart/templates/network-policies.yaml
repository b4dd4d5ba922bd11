{{- if .Values.networkPolicy.enabled }}
{{- $scheduler := list . "scheduler" -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "plimsoll.metadata" $scheduler | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "plimsoll.selector" $scheduler | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: http }, { port: grpc }]
      from: {{ toJson .Values.networkPolicy.clients }}
{{- range .Values.models }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "plimsoll.metadata" (list $ "worker" .name) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "plimsoll.selector" (list $ "worker" .name) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: grpc }]
      from:
        - podSelector:
            matchLabels:
              {{- include "plimsoll.selector" $scheduler | nindent 14 }}
{{- end }}
{{- end }}
