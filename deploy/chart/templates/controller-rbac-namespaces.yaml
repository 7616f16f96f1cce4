{{- if and .Values.controller.enabled .Values.controller.rbac.readNamespaces }}
{{- $name := include "kubelane.name" (list . "controller-namespaces") -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
rules:
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
{{ include "kubelane.grant" (list . "controller" "ClusterRole" $name) }}
{{- end }}
