{{- with .Values.ingress }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "belfry.metadata" (list $ "" "node") | nindent 2 }}
  {{- with .annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - secretName: {{ quote .tlsSecret }}
      hosts: {{ toJson .hosts }}
  {{- end }}
  rules:
    {{- range .hosts }}
    - host: {{ quote . }}
      http:
        paths:
          {{- range list "/realtime/v1" "/socket" "/api" }}
          - path: {{ . }}
            pathType: Prefix
            backend:
              service:
                name: {{ include "belfry.name" $ }}
                port: {name: http}
          {{- end }}
    {{- end }}
{{- end }}
{{- end }}
