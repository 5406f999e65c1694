{{- range $role := list "gateway" "prefill" "decode" }}
{{- with (index $.Values $role).disruptionBudget }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "splitserve.metadata" (list $ $role) | nindent 2 }}
spec:
  maxUnavailable: {{ .maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "splitserve.componentSelector" (list $ $role) | nindent 6 }}
{{- end }}
{{- end }}
