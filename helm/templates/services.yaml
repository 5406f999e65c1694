apiVersion: v1
kind: Service
metadata:
  {{- include "splitserve.metadata" (list . "gateway") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  {{- with .Values.service.ipFamilyPolicy }}
  ipFamilyPolicy: {{ . }}
  {{- end }}
  {{- with .Values.service.ipFamilies }}
  ipFamilies: {{ toJson . }}
  {{- end }}
  selector: {{- include "splitserve.componentSelector" (list . "gateway") | nindent 4 }}
  ports:
    - name: http
      port: {{ include "splitserve.port.http" . }}
      targetPort: http
      appProtocol: {{ include "splitserve.scheme" . }}
    - name: grpc
      port: {{ include "splitserve.port.grpc" . }}
      targetPort: grpc
      appProtocol: {{ if .Values.secrets.gatewayTls }}tls{{ else }}kubernetes.io/h2c{{ end }}
---
# The gateways' probe port has no key, so it stays off the Service above, which may be public.
apiVersion: v1
kind: Service
metadata: {{- include "splitserve.metadata" (list . "metrics") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "splitserve.componentSelector" (list . "gateway") | nindent 4 }}
  ports:
    - {name: probe, port: {{ include "splitserve.port.probe" . }}, targetPort: probe}
{{- range include "splitserve.pools" $ | fromJsonArray }}
---
apiVersion: v1
kind: Service
metadata: {{- include "splitserve.metadata" (list $ .) | nindent 2 }}
spec:
  clusterIP: None
  # Gateways ask the workers themselves, and must not lose sight of one that is draining.
  publishNotReadyAddresses: true
  selector:
    {{- include "splitserve.componentSelector" (list $ .) | nindent 4 }}
    {{- if (include "splitserve.settings" (list $ .) | fromYaml).parallel.spansNodes }}
    # Only a group's leader takes requests and has metrics.
    leaderworkerset.sigs.k8s.io/worker-index: "0"
    {{- end }}
  ports:
    - {name: worker, port: {{ include "splitserve.port.worker" $ }}, targetPort: worker}
    - {name: probe, port: {{ include "splitserve.port.probe" $ }}, targetPort: probe}
{{- end }}
