{{/* The pools of workers, as a JSON list. An elastic pool takes the place of both the others. */}}
{{- define "splitserve.pools" -}}
{{ ternary (list "elastic") (list "prefill" "decode") (dig "elastic" "enabled" false .Values.AsMap) | toJson }}
{{- end }}

{{/* The gateway and the pools, as a JSON list. The templates call each of them a role. */}}
{{- define "splitserve.roles" -}}
{{ prepend (include "splitserve.pools" . | fromJsonArray) "gateway" | toJson }}
{{- end }}

{{/* A role's values, merged over those of `workers`. Takes (list $ role). */}}
{{- define "splitserve.settings" -}}
{{- $ := first . }}
{{- $role := last . }}
{{- $roleValues := index $.Values $role }}
{{- $shared := ternary dict $.Values.workers (eq $role "gateway") }}
{{- $settings := mergeOverwrite (deepCopy $shared) (deepCopy $roleValues) }}
{{- range list "extraArgs" "extraEnv" "extraVolumes" "extraVolumeMounts" "tolerations" }}
  {{- $_ := set $settings . (concat (get $shared . | default list) (get $roleValues . | default list) | default list) }}
{{- end }}
{{- $_ := set $settings "gpu" (and (ne $role "gateway") (eq $.Values.device "cuda")) }}
{{- $_ := set $settings "parallel" (include "splitserve.parallel" (list $role $settings.parallel) | fromYaml) }}
{{- toYaml $settings }}
{{- end }}

{{/* The sizes with their defaults, `ranksPerPod` and `spansNodes`. Takes (list role parallel). */}}
{{- define "splitserve.parallel" -}}
{{- $role := first . }}
{{- $given := last . | default dict }}
{{- $ep := $given.ep | default 1 | int }}
{{- $tp := $given.tp | default $ep | int }}
{{- $pp := $given.pp | default 1 | int }}
{{- $nodes := $given.nodes | default 1 | int }}
{{- $ranks := mul $tp $pp }}
{{- if and $given (eq $role "gateway") }}
  {{- fail "gateway.parallel: only workers have ranks" }}
{{- else if mod $tp $ep }}
  {{- fail (printf "%s.parallel: ep (%d) must divide tp (%d)" $role $ep $tp) }}
{{- else if mod $ranks $nodes }}
  {{- fail (printf "%s.parallel: nodes (%d) must divide tp x pp (%d)" $role $nodes $ranks) }}
{{- end }}
{{- toYaml (dict "tp" $tp "pp" $pp "ep" $ep "nodes" $nodes "ranksPerPod" (div $ranks $nodes) "spansNodes" (gt $nodes 1)) }}
{{- end }}

{{/* The apiVersion, kind and name of what runs a role's pods. Takes (list $ role). */}}
{{- define "splitserve.workload" -}}
{{- $name := printf "%s-%s" (include "splitserve.name" (first .)) (last .) }}
{{- if (include "splitserve.settings" . | fromYaml).parallel.spansNodes }}
  {{- /* Its controller makes a Service of the same name, which must not be the gateways' one. */}}
  {{- $name = print $name "-group" }}
  {{- /* A label of 63 characters holds it, a group's number and a StatefulSet's revision. */}}
  {{- if gt (len $name) 48 }}
    {{- fail (printf "%s.parallel.nodes needs a shorter release name: %s has more than 48 characters" (last .) $name) }}
  {{- end }}
  {{- toYaml (dict "apiVersion" "leaderworkerset.x-k8s.io/v1" "kind" "LeaderWorkerSet" "name" $name) }}
{{- else }}
  {{- toYaml (dict "apiVersion" "apps/v1" "kind" "Deployment" "name" $name) }}
{{- end }}
{{- end }}

{{/* A container's resources, with its GPUs. This and the next take (dict "root" $ "role" role "settings" settings). */}}
{{- define "splitserve.resources" -}}
{{- $resources := deepCopy (.settings.resources | default dict) }}
{{- $limits := $resources.limits | default dict }}
{{- if .settings.gpu }}
  {{- $gpu := "nvidia.com/gpu" }}
  {{- $ranks := int .settings.parallel.ranksPerPod }}
  {{- /* A MIG slice or a shared GPU has another name under nvidia.com. */}}
  {{- range $name, $_ := $limits }}
    {{- if and (hasPrefix "nvidia.com/" $name) (not (hasKey $limits $gpu)) }}{{ $gpu = $name }}{{ end }}
  {{- end }}
  {{- if not (hasKey $limits $gpu) }}
    {{- $_ := set $limits $gpu $ranks }}
  {{- else if ne (get $limits $gpu | int) $ranks }}
    {{- fail (printf "%s has a limit of %v %s, but parallel gives a pod %d (tp x pp / nodes)" .role (get $limits $gpu) $gpu $ranks) }}
  {{- end }}
{{- end }}
{{- $limits = merge $limits (dig "rdma" "resources" dict .settings) }}
{{- if $limits }}{{ $_ := set $resources "limits" $limits }}{{ end }}
{{- toYaml $resources }}
{{- end }}

{{/*
A role's update strategy. Starting a new pod first needs a spare GPU, and waits for ever
without one. So GPU workers are replaced in place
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
