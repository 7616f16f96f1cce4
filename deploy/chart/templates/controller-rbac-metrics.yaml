{{- if and .Values.controller.enabled .Values.controller.protectMetrics -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "kubelane.name" (list . "controller-metrics") }}
{{ include "kubelane.grant" (list . "controller" "ClusterRole" "system:auth-delegator") }}
{{- end }}
