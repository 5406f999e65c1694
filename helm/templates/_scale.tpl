{{/* A worker's flags for its ranks, adapters and tiers. Each takes what splitserve.args does. */}}

{{- define "splitserve.parallelArgs" }}
{{- $parallel := .settings.parallel }}
{{- range $name, $size := pick $parallel "tp" "pp" "ep" }}
{{- if gt (int $size) 1 }}
- --{{ $name }}-size={{ int $size }}
{{- end }}
{{- end }}
{{- if $parallel.spansNodes }}
{{- /* The LeaderWorkerSet controller gives every container these variables. */}}
- --nnodes={{ int $parallel.nodes }}
- --node-rank=$(LWS_WORKER_INDEX)
- --dist-init-addr=$(LWS_LEADER_ADDRESS):{{ include "splitserve.port.ranks" . }}
{{- end }}
{{- end }}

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
{{- range $holder := list "gateway" "prefill" "decode" }}
  {{- range (include "splitserve.settings" (list $ $holder) | fromYaml).extraVolumeMounts }}
    {{- if hasPrefix (print (clean .mountPath) "/") $folder }}{{ $holders = append $holders $holder }}{{ end }}
  {{- end }}
{{- end }}
{{- if and $holders (not (has $role $holders)) }}
  {{- fail (printf "lora.adapters.%s is on no volume of %s: use modelCache.volume or workers.extraVolumeMounts" (last .) $role) }}
{{- end }}
{{- end }}

{{- define "splitserve.tierArgs" }}
{{- $tiers := .root.Values.tieredCache }}
{{- $storage := $tiers.storage }}
{{- if and $storage.volume $storage.urlSecret }}
  {{- fail "tieredCache.storage takes volume or urlSecret, not both" }}
{{- else if and (or $storage.volume $storage.urlSecret) (not $tiers.enabled) }}
  {{- fail "tieredCache.storage needs tieredCache.enabled" }}
{{- end }}
{{- range $kind, $source := $storage.volume }}
  {{- if or $source.readOnly (has $kind (list "configMap" "secret" "projected" "downwardAPI" "image")) }}
    {{- fail "tieredCache.storage.volume must be writable" }}
  {{- end }}
{{- end }}
{{- if $tiers.enabled }}
- --enable-hierarchical-cache
{{- if $tiers.hostGB }}
- --hicache-size={{ $tiers.hostGB }}
{{- else }}
- --hicache-ratio={{ $tiers.hostRatio }}
{{- end }}
- --hicache-storage-size={{ $storage.sizeGB }}
{{- end }}
{{- end }}
