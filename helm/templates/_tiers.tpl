{{/* A worker's flags for the tiered cache. Takes the same dict as splitserve.args. */}}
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
