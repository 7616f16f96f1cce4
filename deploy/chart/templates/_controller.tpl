{{- define "kubelane.provider" -}}
{{ required "set controller.provider to openstack or azure" .Values.controller.provider }}
{{- end }}

{{- define "kubelane.secretName" -}}
{{- $stock := dict "openstack" "cloud-config" "azure" "azure-cloud-provider" }}
{{- .Values.controller.cloudConfig.secretName | default (get $stock (include "kubelane.provider" .)) }}
{{- end }}

{{- define "kubelane.secretKey" -}}
{{- $stock := dict "openstack" "cloud.conf" "azure" "cloud-config" }}
{{- .Values.controller.cloudConfig.key | default (get $stock (include "kubelane.provider" .)) }}
{{- end }}

{{/* The Leases that the controller holds, named as it names them. */}}
{{- define "kubelane.leases" -}}
{{- $provider := include "kubelane.provider" . }}
{{- $names := list }}
{{- if .Values.controller.defaultClass }}
{{- $names = append $names (printf "kubelane-%s" $provider) }}
{{- end }}
{{- with .Values.controller.loadBalancerClass }}
{{- $names = append $names (printf "kubelane-%s-%s" $provider (regexReplaceAll "[^a-z0-9]" (lower .) "-")) }}
{{- end }}
{{- if eq $provider "azure" }}
{{- $names = append $names "aks-managed-resource-locker" }}
{{- end }}
{{- join ", " $names }}
{{- end }}
