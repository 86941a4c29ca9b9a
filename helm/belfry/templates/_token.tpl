{{/*
A token for /metrics, signed with the given secret of 64 hex digits.

Helm has SHA-256 but neither HMAC nor XOR, so this is RFC 2104 with a table: the secret fills one
block exactly, and each of its 16 characters is looked up XORed with the inner and the outer pad.
*/}}
{{- define "belfry.metricsToken" -}}
{{- $innerPad := splitList " " "06 07 04 05 02 03 00 01 0e 0f 57 54 55 52 53 50" -}}
{{- $outerPad := splitList " " "6c 6d 6e 6f 68 69 6a 6b 64 65 3d 3e 3f 38 39 3a" -}}
{{- $innerKey := "" -}}
{{- $outerKey := "" -}}
{{- range splitList "" . -}}
{{- $digit := print "0x" . | int -}}
{{- $innerKey = print $innerKey (index $innerPad $digit) -}}
{{- $outerKey = print $outerKey (index $outerPad $digit) -}}
{{- end -}}
{{- $header := include "belfry.base64Url" `{"alg":"HS256","typ":"JWT"}` -}}
{{- $claims := include "belfry.base64Url" `{"sub":"prometheus","role":"supabase_admin","exp":4102444800}` -}}
{{- $signed := print $header "." $claims -}}
{{- $inner := print (include "belfry.fromHex" $innerKey) $signed | sha256sum -}}
{{- $outer := print $outerKey $inner | include "belfry.fromHex" | sha256sum -}}
{{ $signed }}.{{ include "belfry.fromHex" $outer | include "belfry.base64Url" }}
{{- end }}

{{- define "belfry.fromHex" -}}
{{- (regexReplaceAll ".." . "%$0" | print "#" | urlParse).fragment -}}
{{- end }}

{{- define "belfry.base64Url" -}}
{{- b64enc . | replace "+" "-" | replace "/" "_" | trimAll "=" -}}
{{- end }}
