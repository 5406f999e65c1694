{{- range $role := include "splitserve.roles" $ | fromJsonArray }}
{{- $scaling := (index $.Values $role).autoscaling }}
{{- if $scaling.enabled }}
{{- if gt (int $scaling.minReplicas) (int $scaling.maxReplicas) }}
  {{- fail (printf "%s.autoscaling.minReplicas is above maxReplicas" $role) }}
{{- end }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "splitserve.metadata" (list $ $role) | nindent 2 }}
spec:
  scaleTargetRef: {{- include "splitserve.workload" (list $ $role) | nindent 4 }}
  {{- $spec := omit $scaling "enabled" "backlogSeconds" }}
  {{- with $scaling.backlogSeconds }}
    {{- if eq $role "gateway" }}
      {{- fail "gateway.autoscaling.backlogSeconds: only workers have a backlog" }}
    {{- end }}
    {{- $target := dict "type" "AverageValue" "averageValue" (printf "%dm" (mulf . 1000 | int)) }}
    {{- $pods := dict "metric" (dict "name" "splitserve_worker_backlog_seconds") "target" $target }}
    {{- $_ := set $spec "metrics" (append ($spec.metrics | default list) (dict "type" "Pods" "pods" $pods)) }}
  {{- end }}
  {{- toYaml $spec | nindent 2 }}
{{- end }}
{{- end }}
