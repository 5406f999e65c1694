{{/* A role's pod template. Takes (dict "root" $ "role" role "settings" settings). */}}
{{- define "splitserve.podTemplate" -}}
{{- $ := .root }}
{{- $role := .role }}
{{- $settings := .settings }}
{{- $storage := include "splitserve.storage" . | fromYaml }}
{{- $selector := include "splitserve.componentSelector" (list $ $role) | fromYaml }}
{{- /* A gateway keeps accepting until its endpoint has been removed everywhere. */}}
{{- $preStopSeconds := ternary 5 0 (eq $role "gateway") -}}
metadata:
  labels: {{- merge (dict) $selector ($settings.podLabels | default dict) | toYaml | nindent 4 }}
  {{- with $settings.podAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- include "splitserve.podBasics" . | nindent 2 }}
  # A process exits within 5 s of its drain limit, and gets 5 s to spare.
  terminationGracePeriodSeconds: {{ add $preStopSeconds $.Values.drainSeconds 10 }}
  topologySpreadConstraints:
    - topologyKey: kubernetes.io/hostname
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {{- toYaml $selector | nindent 10 }}
  containers:
    - name: {{ $role }}
      {{- include "splitserve.containerBasics" $ | nindent 6 }}
      command: [splitserve]
      args: {{- include "splitserve.args" . | nindent 8 }}
      env: {{- include "splitserve.env" . | nindent 8 }}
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
      resources: {{- include "splitserve.resources" . | nindent 8 }}
      volumeMounts: {{- toYaml $storage.mounts | nindent 8 }}
  volumes: {{- toYaml $storage.volumes | nindent 4 }}
{{- end }}

{{- range $role := include "splitserve.roles" $ | fromJsonArray }}
{{- $component := list $ $role }}
{{- $settings := include "splitserve.settings" $component | fromYaml }}
{{- $context := dict "root" $ "role" $role "settings" $settings }}
{{- $workload := include "splitserve.workload" $component | fromYaml }}
{{- $metadata := include "splitserve.metadata" $component | fromYaml }}
---
apiVersion: {{ $workload.apiVersion }}
kind: {{ $workload.kind }}
metadata: {{- set $metadata "name" $workload.name | toYaml | nindent 2 }}
spec:
  {{- if not $settings.autoscaling.enabled }}
  replicas: {{ int $settings.replicas }}
  {{- end }}
  {{- if $settings.parallel.spansNodes }}
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {{- include "splitserve.rollingUpdate" $context | nindent 6 }}
  # A leader is not ready until it has met the other ranks.
  startupPolicy: LeaderCreated
  leaderWorkerTemplate:
    size: {{ int $settings.parallel.nodes }}
    # Ranks meet only once, so none can join a group that is running.
    restartPolicy: RecreateGroupOnPodRestart
    # The leader uses this template too.
    workerTemplate: {{- include "splitserve.podTemplate" $context | nindent 6 }}
  {{- else }}
  selector:
    matchLabels: {{- include "splitserve.componentSelector" $component | nindent 6 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{- include "splitserve.rollingUpdate" $context | nindent 6 }}
  # This gives gateways time to find a new pod before an old one stops.
  minReadySeconds: 10
  progressDeadlineSeconds: {{ add $.Values.startupSeconds $.Values.drainSeconds 600 }}
  template: {{- include "splitserve.podTemplate" $context | nindent 4 }}
  {{- end }}
{{- end }}
