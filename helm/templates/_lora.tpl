{{/* A worker's flags for LoRA adapters. Takes the same dict as splitserve.args. */}}
{{- define "splitserve.loraArgs" }}
{{- $lora := .root.Values.lora }}
{{- $adapters := $lora.adapters | default dict }}
{{- if and $adapters (not $lora.enabled) }}
  {{- fail "lora.adapters needs lora.enabled" }}
{{- else if gt (len $adapters) (int $lora.maxLoaded) }}
  {{- fail "lora.adapters has more than lora.maxLoaded" }}
{{- end }}
{{- if $lora.enabled }}
- --enable-lora
- --max-lora-rank={{ int $lora.maxRank }}
- --max-loras-per-batch={{ int $lora.maxPerBatch }}
- --max-loaded-loras={{ int $lora.maxLoaded }}
{{- end }}
{{- range $name, $path := $adapters }}
  {{- if or (has $name (list "" "default")) (contains "=" $name) }}
    {{- fail (printf "lora.adapters cannot have the name %q" $name) }}
  {{- end }}
  {{- include "splitserve.requireAdapter" (list $.root $.role $name) }}
- {{ printf "--lora-paths=%s=%s" $name $path | quote }}
{{- end }}
{{- end }}

{{/*
Fails if an adapter is under /models or any role's extra mount, and this role has no such volume.
A folder elsewhere may be in the image. Takes (list $ role name).
*/}}
{{- define "splitserve.requireAdapter" }}
{{- $ := first . }}
{{- $role := index . 1 }}
{{- $folder := print (get $.Values.lora.adapters (last .) | clean) "/" }}
{{- $holders := list }}
{{- if hasPrefix "/models/" $folder }}
  {{- $holders = ternary (list "nobody") (list $role) (empty $.Values.modelCache.volume) }}
{{- end }}
{{- range $holder := include "splitserve.roles" $ | fromJsonArray }}
  {{- range (include "splitserve.settings" (list $ $holder) | fromYaml).extraVolumeMounts }}
    {{- if hasPrefix (print (clean .mountPath) "/") $folder }}{{ $holders = append $holders $holder }}{{ end }}
  {{- end }}
{{- end }}
{{- if and $holders (not (has $role $holders)) }}
  {{- fail (printf "lora.adapters.%s is on no volume of %s: use modelCache.volume or workers.extraVolumeMounts" (last .) $role) }}
{{- end }}
{{- end }}
