{{- define "splitserve.monitorRule" -}}
- ports: [{port: probe}]
  {{- with .Values.networkPolicy.monitors }}
  from: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{- define "splitserve.workerSelector" -}}
matchLabels: {{- include "splitserve.selector" . | nindent 2 }}
matchExpressions:
  - {key: app.kubernetes.io/component, operator: In, values: [prefill, decode, elastic]}
{{- end }}

{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "splitserve.metadata" (list . "gateway") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "splitserve.componentSelector" (list . "gateway") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}, {port: grpc}]
      {{- with .Values.networkPolicy.clients }}
      from:
        {{- toYaml . | nindent 8 }}
        - podSelector:
            matchLabels: {{- include "splitserve.componentSelector" (list $ "test") | nindent 14 }}
      {{- end }}
    {{- include "splitserve.monitorRule" . | nindent 4 }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "splitserve.metadata" (list . "workers") | nindent 2 }}
spec:
  podSelector: {{- include "splitserve.workerSelector" . | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    # Every port, because NIXL, gloo and NCCL pick their own. This rule is all that guards them.
    - from:
        - podSelector: {{- include "splitserve.workerSelector" . | nindent 12 }}
    - ports: [{port: worker}]
      from:
        - podSelector:
            matchLabels: {{- include "splitserve.componentSelector" (list . "gateway") | nindent 14 }}
    {{- include "splitserve.monitorRule" . | nindent 4 }}
{{- end }}
