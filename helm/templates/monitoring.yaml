{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{- $metadata := include "splitserve.metadata" (list . "metrics") | fromYaml }}
metadata: {{- merge $metadata (dict "labels" .Values.serviceMonitor.labels) | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "splitserve.selector" . | nindent 6 }}
  # One job for all roles, named after the release. The dashboard selects by it.
  jobLabel: app.kubernetes.io/instance
  endpoints:
    - {port: probe, path: /metrics}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
{{- $metadata := include "splitserve.metadata" (list . "dashboard") | fromYaml }}
metadata: {{- merge $metadata (dict "labels" .Values.dashboard.labels) | toYaml | nindent 2 }}
data:
  splitserve.json: {{ .Files.Get "dashboards/splitserve.json" | quote }}
{{- end }}
