{{/* The arguments and the environment of a role's process. Both templates take (dict "root" $ "role" role "settings" settings). */}}

{{- define "splitserve.args" -}}
{{- $ := .root }}
{{- $role := .role }}
{{- $model := required "model is required: --set model=NAME, a Hugging Face name or a folder on a volume" $.Values.model -}}
- {{ ternary "decode" $role (eq $role "elastic") }}
- {{ printf "--model=%s" $model | quote }}
{{- with $.Values.revision }}
- {{ printf "--revision=%s" . | quote }}
{{- end }}
{{- with $.Values.tokenizer }}
- {{ printf "--tokenizer=%s" . | quote }}
{{- end }}
{{- with $.Values.hfOverrides }}
- {{ printf "--hf-overrides=%s" (toJson .) | quote }}
{{- end }}
- --probe-port={{ include "splitserve.port.probe" $ }}
- --drain-timeout={{ int $.Values.drainSeconds }}
- --log-format=json
{{- if $.Values.secrets.clusterTls }}
- --cluster-tls=/etc/splitserve/cluster-tls
{{- end }}
{{- if eq $role "gateway" }}
{{- /* It listens on every address, IPv4 and IPv6, because `kubectl port-forward` arrives on loopback. */}}
- "--host=::"
- --port={{ include "splitserve.port.http" $ }}
- --grpc-port={{ include "splitserve.port.grpc" $ }}
{{- range include "splitserve.pools" $ | fromJsonArray }}
- {{ ternary "--workers" (printf "--%s-workers" .) (eq . "elastic") }}={{ include "splitserve.host" (list $ .) }}:{{ include "splitserve.port.worker" $ }}
{{- end }}
{{- if ($.Values.elastic).enabled }}
- --elastic
- --min-prefill-workers={{ int $.Values.elastic.minPrefill }}
- --min-decode-workers={{ int $.Values.elastic.minDecode }}
{{- end }}
{{- with $.Values.placement }}
- --placement={{ . }}
{{- end }}
{{- if $.Values.isolateTenants }}
- --isolate-tenants
{{- end }}
{{- with $.Values.toolCallParser }}
- --tool-call-parser={{ . }}
{{- end }}
{{- with $.Values.reasoningParser }}
- --reasoning-parser={{ . }}
{{- end }}
{{- if $.Values.escapeSpecialTokens }}
- --escape-special-tokens
{{- end }}
{{- if $.Values.secrets.gatewayTls }}
- --ssl-certfile=/etc/splitserve/gateway-tls/tls.crt
- --ssl-keyfile=/etc/splitserve/gateway-tls/tls.key
{{- end }}
{{- else }}
- --host=$(POD_IP)
- --port={{ include "splitserve.port.worker" $ }}
- --device={{ $.Values.device }}
{{- if eq $role "elastic" }}
- --elastic
{{- end }}
{{- with $.Values.targetItlMs }}
- --target-itl-ms={{ . }}
{{- end }}
{{- with $.Values.activationDtype }}
- --activation-dtype={{ . }}
{{- end }}
{{- with dig "rdma" "devices" list .settings }}
- {{ printf "--transfer-interface=%s" (join "," .) | quote }}
{{- end }}
{{- include "splitserve.parallelArgs" . }}
{{- include "splitserve.loraArgs" . }}
{{- include "splitserve.tierArgs" . }}
{{- end }}
{{- /* Flags that the chart sets itself, each with the advice for one who puts it in extraArgs. */}}
{{- $fixed :=  "the Services and probes depend on it" }}
{{- $owned := dict "--model" "set model" "--model-path" "set model" "--device" "set device" "--drain-timeout" "set drainSeconds" "--port" $fixed "--grpc-port" $fixed "--probe-port" $fixed }}
{{- range $short, $long := dict "tp" "tensor" "pp" "pipeline" "ep" "expert" }}
  {{- range list $short (print $short "-size") (print $long "-parallel-size") }}
    {{- $_ := set $owned (print "--" .) (printf "set parallel.%s, from which the GPU count follows" $short) }}
  {{- end }}
{{- end }}
{{- range list "tp" "pp" }}
  {{- $_ := set $owned (print "-" .) (get $owned (print "--" .)) }}
{{- end }}
{{- $_ := set $owned "--tensor-parallel" (get $owned "--tp") }}
{{- range list "--nnodes" "--node-rank" "--dist-init-addr" "--nccl-init-addr" }}
  {{- $_ := set $owned . "set parallel.nodes" }}
{{- end }}
{{- range $argument := .settings.extraArgs }}
{{- with get $owned (splitList "=" $argument | first | replace "_" "-") }}
  {{- fail (printf "the extraArgs of %s cannot have %s: %s" $role $argument .) }}
{{- end }}
- {{ quote $argument }}
{{- end }}
{{- end }}

{{- define "splitserve.env" -}}
{{- $secrets := .root.Values.secrets }}
{{- $env := list
  (dict "name" "POD_IP" "valueFrom" (dict "fieldRef" (dict "fieldPath" "status.podIP")))
  (dict "name" "HOME" "value" "/home/splitserve")
  (dict "name" "XDG_CACHE_HOME" "value" "/home/splitserve/.cache")
  (dict "name" "HF_HOME" "value" "/models/huggingface")
}}
{{- if not .settings.gpu }}
  {{- /* CUDA images ask for every GPU of the node. */}}
  {{- $env = append $env (dict "name" "NVIDIA_VISIBLE_DEVICES" "value" "void") }}
{{- end }}
{{- $tokens := dict
  "HF_TOKEN" $secrets.hubToken
  "SPLITSERVE_CLUSTER_TOKEN" ($secrets.clusterToken | default (printf "%s-token" (include "splitserve.name" .root)))
}}
{{- if eq .role "gateway" }}
  {{- $_ := set $tokens "SPLITSERVE_API_KEY" $secrets.apiKey }}
  {{- $_ := set $tokens "SPLITSERVE_TENANTS" $secrets.tenants }}
  {{- $_ := set $tokens "SPLITSERVE_ADMIN_API_KEY" $secrets.adminApiKey }}
{{- end }}
{{- range $name, $secret := $tokens }}
  {{- if $secret }}
    {{- $env = append $env (dict "name" $name "valueFrom" (dict "secretKeyRef" (dict "name" $secret "key" "token"))) }}
  {{- end }}
{{- end }}
{{- if and .root.Values.tieredCache.enabled (ne .role "gateway") }}
  {{- $storage := .root.Values.tieredCache.storage }}
  {{- $place := dict "value" "none" }}
  {{- if $storage.volume }}
    {{- $place = dict "value" "/var/cache/splitserve/pages" }}
  {{- else if $storage.urlSecret }}
    {{- $place = dict "valueFrom" (dict "secretKeyRef" (dict "name" $storage.urlSecret "key" "url")) }}
  {{- end }}
  {{- $env = append $env (set $place "name" "SPLITSERVE_HICACHE_STORAGE") }}
{{- end }}
{{- /* Server-side apply refuses a repeated name, so the last value takes the first one's place. */}}
{{- $names := list }}
{{- $last := dict }}
{{- range concat $env .settings.extraEnv }}
  {{- $names = append $names .name }}
  {{- $_ := set $last .name . }}
{{- end }}
{{- $env = list }}
{{- range uniq $names }}{{ $env = append $env (get $last .) }}{{ end }}
{{- toYaml $env }}
{{- end }}
