{{- range $role := list "gateway" "prefill" "decode" }}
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
  {{- omit $scaling "enabled" | toYaml | nindent 2 }}
{{- end }}
{{- end }}
