{{/* The pod settings that the roles share with the test pod. Takes (dict "root" $ "settings" settings). */}}
{{- define "splitserve.podBasics" -}}
# A Service named splitserve would otherwise put SPLITSERVE_* variables in the environment.
enableServiceLinks: false
automountServiceAccountToken: false
securityContext: {{- toYaml .root.Values.podSecurityContext | nindent 2 }}
{{- with .root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- $tolerations := .settings.tolerations }}
{{- if .settings.gpu }}
  {{- $tolerations = append $tolerations (dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule") }}
{{- end }}
{{- with $tolerations }}
tolerations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with pick .settings "nodeSelector" "affinity" "priorityClassName" "runtimeClassName" "serviceAccountName" }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "splitserve.containerBasics" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* A role's `volumes` and `mounts`. Takes (dict "root" $ "role" role "settings" settings). */}}
{{- define "splitserve.storage" -}}
{{- $values := .root.Values }}
{{- $empty := dict "emptyDir" dict }}
{{- $all := list
  (list "models" "/models" ($values.modelCache.volume | default $empty))
  (list "home" "/home/splitserve" $empty)
  (list "tmp" "/tmp" $empty)
}}
{{- if ne .role "gateway" }}
  {{- $perRank := regexFind "[0-9]+" .settings.shmSize }}
  {{- $shm := print (mul (atoi $perRank) .settings.parallel.ranksPerPod) (trimPrefix $perRank .settings.shmSize) }}
  {{- $all = append $all (list "shm" "/dev/shm" (dict "emptyDir" (dict "medium" "Memory" "sizeLimit" $shm))) }}
  {{- with $values.tieredCache.storage.volume }}
    {{- $all = append $all (list "pages" "/var/cache/splitserve" .) }}
  {{- end }}
{{- else if $values.secrets.gatewayTls }}
  {{- $all = append $all (list "gateway-tls" "/etc/splitserve/gateway-tls" (dict "secret" (dict "secretName" $values.secrets.gatewayTls))) }}
{{- end }}
{{- with $values.secrets.clusterTls }}
  {{- $all = append $all (list "cluster-tls" "/etc/splitserve/cluster-tls" (dict "secret" (dict "secretName" .))) }}
{{- end }}
{{- $volumes := list }}
{{- $mounts := list }}
{{- range $all }}
  {{- $volumes = append $volumes (merge (dict "name" (first .)) (last .)) }}
  {{- $mounts = append $mounts (dict "name" (first .) "mountPath" (index . 1)) }}
{{- end }}
{{- toYaml (dict "volumes" (concat $volumes .settings.extraVolumes) "mounts" (concat $mounts .settings.extraVolumeMounts)) }}
{{- end }}
