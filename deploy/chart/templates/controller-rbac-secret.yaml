{{- if and .Values.controller.enabled .Values.controller.cloudConfig.watch }}
{{- $name := include "kubelane.name" (list . "controller-secret") -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    # The value of --cloud-config-secret-name.
    resourceNames: [{{ include "kubelane.secretName" . }}]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
{{ include "kubelane.grant" (list . "controller" "Role" $name) }}
{{- end }}
