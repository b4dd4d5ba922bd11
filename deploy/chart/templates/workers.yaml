{{- range include "plimsoll.models" . | fromJson }}
{{- $own := list $ "worker" .name }}
{{- $card := hasPrefix "cuda" .device }}
{{- if $card }}
{{- if not (contains "nvidia.com/" (toJson .resources)) }}
{{- $_ := mergeOverwrite .resources (dict "limits" (dict "nvidia.com/gpu" 1)) }}
{{- end }}
{{- $_ := set . "tolerations" (append .tolerations (dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule")) }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "plimsoll.metadata" $own | nindent 2 }}
spec:
  {{- if not .autoscaling.enabled }}
  replicas: {{ int .replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add .startupSeconds 600 }}
  # An old worker stays until caches of DNS have let schedulers find the new one.
  minReadySeconds: 35
  strategy:
    rollingUpdate: {{ pick . "maxSurge" "maxUnavailable" | toJson }}
  selector:
    matchLabels:
      {{- include "plimsoll.selector" $own | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "plimsoll.labels" $own | nindent 8 }}
      annotations: {{ include "plimsoll.podAnnotations" (list $ . "workerSecret" "hubToken") }}
    spec:
      {{- include "plimsoll.pod" (list $ .) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add .drainSeconds 5 }}
      containers:
        - name: worker
          {{- include "plimsoll.container" (list $ (ternary "plimsoll-worker-cuda" "plimsoll-worker-cpu" $card)) | nindent 10 }}
          command: [plimsoll-worker]
          args:
            - {{ print "--model=" .model | quote }}
            - {{ print "--model-name=" .servedName | quote }}
            - {{ print "--device=" .device | quote }}
            - --listen=0.0.0.0:{{ int .port }}
            - --drain-timeout={{ int .drainSeconds }}s
            {{- range .args }}
            - {{ quote . }}
            {{- end }}
          env:
            - { name: HF_HOME, value: /cache }
            # The driver keeps compiled kernels under it.
            - { name: HOME, value: /tmp }
            {{- include "plimsoll.secretVariable" (list $ "workerSecret" "PLIMSOLL_WORKER_SECRET") | indent 12 }}
            {{- include "plimsoll.secretVariable" (list $ "hubToken" "HF_TOKEN") | indent 12 }}
            {{- range .env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - { name: grpc, containerPort: {{ int .port }} }
          # A worker answers once its model is loaded, and exits by itself if a step is stuck.
          startupProbe:
            grpc: { port: {{ int .port }} }
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: {{ div (add .startupSeconds 4) 5 }}
          readinessProbe:
            grpc: { port: {{ int .port }} }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            grpc: { port: {{ int .port }} }
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson .resources }}
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: cache
          {{- if or $.Values.cache.existingClaim $.Values.cache.size }}
          persistentVolumeClaim:
            claimName: {{ $.Values.cache.existingClaim | default (include "plimsoll.name" $) | quote }}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - { name: tmp, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  {{- include "plimsoll.metadata" $own | nindent 2 }}
spec:
  # Its name has a record for each ready worker, and schedulers follow those.
  clusterIP: None
  selector:
    {{- include "plimsoll.selector" $own | nindent 4 }}
  ports:
    - { name: grpc, port: {{ int .port }} }
{{- end }}
