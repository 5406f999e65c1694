{{- range $role := include "splitserve.roles" $ | fromJsonArray }}
{{- $settings := include "splitserve.settings" (list $ $role) | fromYaml }}
{{- with $settings.disruptionBudget }}
{{- /* Evicting any pod of a group stops the group, so the budget covers them all. */}}
{{- if and $settings.parallel.spansNodes (kindIs "string" .maxUnavailable) }}
  {{- fail (printf "%s.disruptionBudget.maxUnavailable must be a number with parallel.nodes: a share of pods can stop a larger share of workers" $role) }}
{{- end }}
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
