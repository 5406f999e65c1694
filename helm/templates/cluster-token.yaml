{{- if not .Values.secrets.clusterToken }}
{{- /* Old and new pods work together during an upgrade, so the token must not change. */}}
{{- $installed := lookup "v1" "Secret" .Release.Namespace (printf "%s-token" (include "splitserve.name" .)) }}
apiVersion: v1
kind: Secret
metadata: {{- include "splitserve.metadata" (list . "token") | nindent 2 }}
data:
  token: {{ dig "data" "token" (randAlphaNum 48 | b64enc) $installed | quote }}
{{- end }}
