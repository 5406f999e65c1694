{{/* A role's values, with those of `workers` beneath. Takes (list $ role). */}}
{{- define "splitserve.settings" -}}
{{- $ := first . }}
{{- $role := last . }}
{{- $own := index $.Values $role }}
{{- $shared := ternary dict $.Values.workers (eq $role "gateway") }}
{{- $settings := mergeOverwrite (deepCopy $shared) (deepCopy $own) }}
{{- range list "extraArgs" "extraEnv" "extraVolumes" "extraVolumeMounts" "tolerations" }}
  {{- $_ := set $settings . (concat (get $shared . | default list) (get $own . | default list) | default list) }}
{{- end }}
{{- $_ := set $settings "gpu" (and (ne $role "gateway") (eq $.Values.device "cuda")) }}
{{- toYaml $settings }}
{{- end }}

{{/* This and the rest take (dict "root" $ "role" role "settings" settings). */}}
{{- define "splitserve.resources" -}}
{{- $resources := deepCopy (.settings.resources | default dict) }}
{{- $limits := merge ($resources.limits | default dict) (dig "rdma" "resources" dict .settings) }}
{{- /* A MIG slice or a shared GPU has another name under nvidia.com. */}}
{{- if and .settings.gpu (not (contains "nvidia.com/" (keys $limits | join " "))) }}
  {{- $_ := set $limits "nvidia.com/gpu" 1 }}
{{- end }}
{{- if $limits }}{{ $_ := set $resources "limits" $limits }}{{ end }}
{{- toYaml $resources }}
{{- end }}

{{/*
A surge needs a spare GPU, and waits for ever without one. So GPU workers are replaced in place
whenever something else can serve meanwhile: another decode worker, or for prefill, decode alone.
*/}}
{{- define "splitserve.rollingUpdate" -}}
{{- $scaling := .settings.autoscaling }}
{{- $fewest := ternary $scaling.minReplicas .settings.replicas $scaling.enabled | int }}
{{- if .settings.rollingUpdate }}
  {{- toYaml .settings.rollingUpdate }}
{{- else if and .settings.gpu (or (eq .role "prefill") (gt $fewest 1)) }}
  {{- toYaml (dict "maxSurge" 0 "maxUnavailable" 1) }}
{{- else }}
  {{- toYaml (dict "maxSurge" 1 "maxUnavailable" 0) }}
{{- end }}
{{- end }}
