{{/* A worker's flags for parallelism. Takes the same dict as splitserve.args. */}}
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
