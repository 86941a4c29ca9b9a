{{- $name := include "belfry.name" . }}
{{- with .Values.monitoring.alerts }}
{{- if .enabled }}
{{- $ours := printf `namespace="%s", job=~"%s(-admin)?"` $.Release.Namespace $name }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "belfry.metadata" (list $ "" "monitoring") | nindent 2 }}
    {{- with .labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- $.Files.Get "files/alerts.yaml" | replace `job=~"belfry.*"` $ours | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- end }}
{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "belfry.metadata" (list $ "-dashboard" "monitoring") | nindent 2 }}
    {{- with .labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
data:
  belfry.json: {{ $.Files.Get "files/dashboard.json" | quote }}
{{- end }}
{{- end }}
