{{/* The prefix of every object's name. It is short enough that "-gateway" still fits in a DNS label. */}}
{{- define "splitserve.name" -}}
{{- $name := ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) (contains .Chart.Name .Release.Name) -}}
{{- $name | trunc 55 | trimSuffix "-" -}}
{{- end }}

{{- define "splitserve.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The labels that select one component. This and the next two take (list $ component). */}}
{{- define "splitserve.componentSelector" -}}
{{ include "splitserve.selector" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "splitserve.metadata" -}}
{{- $ := first . -}}
name: {{ include "splitserve.name" $ }}-{{ last . }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "splitserve.componentSelector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
  helm.sh/chart: {{ $.Chart.Name }}-{{ $.Chart.Version | replace "+" "_" }}
{{- end }}

{{- define "splitserve.host" -}}
{{ include "splitserve.name" (first .) }}-{{ last . }}.{{ (first .).Release.Namespace }}.svc
{{- end }}

{{- define "splitserve.port.http" }}30000{{ end }}
{{- define "splitserve.port.grpc" }}30001{{ end }}
{{- define "splitserve.port.probe" }}30002{{ end }}
{{- define "splitserve.port.worker" }}30010{{ end }}
{{- define "splitserve.port.ranks" }}30011{{ end }}

{{- define "splitserve.scheme" }}{{ if .Values.secrets.gatewayTls }}https{{ else }}http{{ end }}{{ end }}
