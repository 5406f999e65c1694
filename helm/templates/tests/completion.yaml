{{- $settings := include "splitserve.settings" (list . "gateway") | fromYaml }}
apiVersion: v1
kind: Pod
metadata:
  {{- include "splitserve.metadata" (list . "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "splitserve.podBasics" (dict "root" . "settings" (omit $settings "affinity")) | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: test
      {{- include "splitserve.containerBasics" . | nindent 6 }}
      command:
        - python
        - -c
        - |
          {{- .Files.Get "files/completion.py" | trim | nindent 10 }}
      env:
        - name: URL
          value: {{ include "splitserve.scheme" . }}://{{ include "splitserve.host" (list . "gateway") }}:{{ include "splitserve.port.http" . }}
        {{- with .Values.secrets.apiKey }}
        - name: API_KEY
          valueFrom:
            secretKeyRef: {name: {{ quote . }}, key: token}
        {{- end }}
        {{- with .Values.secrets.gatewayTls }}
        - name: CERTIFICATE
          valueFrom:
            secretKeyRef: {name: {{ quote . }}, key: tls.crt}
        {{- end }}
      resources:
        requests: {cpu: 100m, memory: 64Mi}
        limits: {cpu: 500m, memory: 128Mi}
