{{- $cache := .Values.cache }}
{{- range include "plimsoll.models" . | fromJson }}
{{- $own := list $ "worker" .name }}
{{- $card := hasPrefix "cuda" .device }}
{{- if $card }}
{{- if not (contains "nvidia.com/" (toJson .resources)) }}
{{- $_ := mergeOverwrite .resources (dict "limits" (dict "nvidia.com/gpu" 1)) }}
{{- end }}
{{- $_ := set . "tolerations" (append .tolerations (dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule")) }}
{{- end }}
{{- /* A StatefulSet's name is in a label of its pods, with 11 more characters. */}}
{{- $name := printf "%s-worker-%s" (include "plimsoll.name" $) .name }}
{{- if and $cache.sizePerWorker (gt (len $name) 52) }}
{{- fail (printf "with cache.sizePerWorker, %s must have at most 52 characters; shorten the model's name" $name) }}
{{- end }}
{{- $hasClaim := or $cache.existingClaim $cache.size $cache.sizePerWorker }}
{{- $namesStorage := contains "ephemeral-storage" (toJson .resources) }}
{{- if and .resources.requests $cache.emptyDirRequest (not $hasClaim) (not $namesStorage) }}
{{- $_ := set .resources.requests "ephemeral-storage" $cache.emptyDirRequest }}
{{- end }}
{{- /* The file of further models is an annotation, so that a change to it replaces the pods. */}}
{{- if .alongside }}
{{- $_ := set . "podAnnotations" (merge (dict "plimsoll/models" (toToml (dict "models" .alongside))) (.podAnnotations | default dict)) }}
{{- end }}
---
apiVersion: apps/v1
kind: {{ include "plimsoll.workerKind" $ }}
metadata:
  {{- include "plimsoll.metadata" $own | nindent 2 }}
spec:
  {{- if not .autoscaling.enabled }}
  replicas: {{ int .replicas }}
  {{- end }}
  # An old worker stays until caches of DNS have let schedulers find the new one.
  minReadySeconds: 35
  {{- if $cache.sizePerWorker }}
  serviceName: {{ $name }}
  podManagementPolicy: Parallel
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $cache.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ quote $cache.sizePerWorker }}
  {{- else }}
  progressDeadlineSeconds: {{ add .startupSeconds 600 }}
  strategy:
    rollingUpdate: {{ pick . "maxSurge" "maxUnavailable" | toJson }}
  {{- end }}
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
            {{- if .alongside }}
            - --models=/etc/plimsoll/models.toml
            {{- end }}
            - {{ print "--device=" .device | quote }}
            - --listen=[::]:{{ int .port }}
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
            {{- include "plimsoll.requestVariables" . | indent 12 }}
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
            {{- if .alongside }}
            - { name: models, mountPath: /etc/plimsoll }
            {{- end }}
      volumes:
        {{- if .alongside }}
        - name: models
          downwardAPI:
            items:
              - { path: models.toml, fieldRef: { fieldPath: "metadata.annotations['plimsoll/models']" } }
        {{- end }}
        {{- if not $hasClaim }}
        - { name: cache, emptyDir: {} }
        {{- else if not $cache.sizePerWorker }}
        - name: cache
          persistentVolumeClaim:
            claimName: {{ $cache.existingClaim | default (include "plimsoll.name" $) | quote }}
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
