{{- /* Both are made once: an upgrade reads them back. They outlive the release, as the members' volumes do. */}}
{{- if not .Values.existingSecret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "belfry.secretName" .)).data }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "belfry.metadata" (list . "" "secrets") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
data:
  {{- if $kept }}
  {{- toYaml $kept | nindent 2 }}
  {{- else }}
  {{- range list "API_JWT_SECRET" "BELFRY_CLUSTER_SECRET" "BELFRY_ENCRYPTION_KEY" }}
  {{ . }}: {{ randBytes 32 | sha256sum | b64enc }}
  {{- end }}
  {{- $metrics := randBytes 32 | sha256sum }}
  METRICS_JWT_SECRET: {{ b64enc $metrics }}
  METRICS_TOKEN: {{ include "belfry.metricsToken" $metrics | b64enc }}
  {{- end }}
{{- end }}
{{- if and .Values.tls.enabled (not .Values.tls.existingSecret) }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "belfry.tlsSecretName" .)).data }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "belfry.metadata" (list . "-tls" "secrets") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
type: kubernetes.io/tls
data:
  {{- if $kept }}
  {{- toYaml $kept | nindent 2 }}
  {{- else }}
  {{- $ca := genPrivateKey "ecdsa" | genCAWithKey "belfry-ca" 3650 }}
  {{- $name := .Values.tls.serverName }}
  {{- $own := genPrivateKey "ecdsa" | genSignedCertWithKey $name nil (list $name) 3650 $ca }}
  ca.crt: {{ b64enc $ca.Cert }}
  tls.crt: {{ b64enc $own.Cert }}
  tls.key: {{ b64enc $own.Key }}
  {{- end }}
{{- end }}
