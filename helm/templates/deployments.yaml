{{- range $role := list "gateway" "prefill" "decode" }}
{{- $component := list $ $role }}
{{- $settings := include "splitserve.settings" $component | fromYaml }}
{{- $context := dict "root" $ "role" $role "settings" $settings }}
{{- $storage := include "splitserve.storage" $context | fromYaml }}
{{- $selector := include "splitserve.componentSelector" $component | fromYaml }}
{{- /* A gateway keeps accepting until its endpoint has been removed everywhere. */}}
{{- $preStopSeconds := ternary 5 0 (eq $role "gateway") }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "splitserve.metadata" $component | nindent 2 }}
spec:
  {{- if not $settings.autoscaling.enabled }}
  replicas: {{ int $settings.replicas }}
  {{- end }}
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{- include "splitserve.rollingUpdate" $context | nindent 6 }}
  # Time for a new pod to be found before an old one stops.
  minReadySeconds: 10
  progressDeadlineSeconds: {{ add $.Values.startupSeconds $.Values.drainSeconds 600 }}
  template:
    metadata:
      labels: {{- merge (dict) $selector ($settings.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with $settings.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "splitserve.podBasics" $context | nindent 6 }}
      # A process exits within 5 s of its drain limit, and gets 5 s to spare.
      terminationGracePeriodSeconds: {{ add $preStopSeconds $.Values.drainSeconds 10 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- toYaml $selector | nindent 14 }}
      containers:
        - name: {{ $role }}
          {{- include "splitserve.containerBasics" $ | nindent 10 }}
          command: [splitserve]
          args: {{- include "splitserve.args" $context | nindent 12 }}
          env: {{- include "splitserve.env" $context | nindent 12 }}
          ports:
            {{- range ternary (list "http" "grpc" "probe") (list "worker" "probe") (eq $role "gateway") }}
            - {name: {{ . }}, containerPort: {{ include (print "splitserve.port." .) $ }}}
            {{- end }}
          startupProbe:
            httpGet: {path: /health, port: probe}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div (add $.Values.startupSeconds 4) 5 }}
          livenessProbe:
            httpGet: {path: /health, port: probe}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: probe}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 2
          {{- if $preStopSeconds }}
          lifecycle:
            preStop:
              sleep: {seconds: {{ $preStopSeconds }}}
          {{- end }}
          resources: {{- include "splitserve.resources" $context | nindent 12 }}
          volumeMounts: {{- toYaml $storage.mounts | nindent 12 }}
      volumes: {{- toYaml $storage.volumes | nindent 8 }}
{{- end }}
