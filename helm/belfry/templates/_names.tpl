{{/* Short enough for the labels that a StatefulSet derives from it. */}}
{{- define "belfry.name" -}}
{{- $release := contains "belfry" .Release.Name | ternary .Release.Name (printf "%s-belfry" .Release.Name) -}}
{{- .Values.fullnameOverride | default $release | replace "." "-" | trunc 44 | trimSuffix "-" -}}
{{- end }}

{{- define "belfry.secretName" -}}
{{- .Values.existingSecret | default (include "belfry.name" .) -}}
{{- end }}

{{- define "belfry.tlsSecretName" -}}
{{- .Values.tls.existingSecret | default (printf "%s-tls" (include "belfry.name" .)) -}}
{{- end }}

{{/* Takes (list $ COMPONENT), where that is "member" or "node". */}}
{{- define "belfry.selector" -}}
app.kubernetes.io/name: belfry
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "belfry.labels" -}}
{{- $root := first . -}}
{{ include "belfry.selector" . }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $root.Release.Service }}
helm.sh/chart: belfry-{{ $root.Chart.Version | replace "+" "_" }}
{{- end }}

{{/* Takes (list $ NAME_SUFFIX COMPONENT). It ends with the labels, so more may follow. */}}
{{- define "belfry.metadata" -}}
{{- $root := first . -}}
name: {{ include "belfry.name" $root }}{{ index . 1 }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "belfry.labels" (list $root (last .)) | nindent 2 }}
{{- end }}

{{/* The gRPC address of each member, in order of seat, separated by commas. */}}
{{- define "belfry.memberAddresses" -}}
{{- $name := include "belfry.name" . -}}
{{- range $index := until (int .Values.members.replicas) -}}
{{- if $index }},{{ end -}}
{{ $name }}-member-{{ add1 $index }}.{{ $name }}-members.{{ $.Release.Namespace }}.svc.{{ $.Values.clusterDomain }}:4002
{{- end -}}
{{- end }}

{{- define "belfry.anyAddress" -}}
{{- eq .Values.ipFamily "IPv6" | ternary "[::]" "0.0.0.0" -}}
{{- end }}
