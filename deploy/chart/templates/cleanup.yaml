{{- if .Values.cleanup.linux -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "kubelane.metadata" (list . "cleanup") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "kubelane.labels" (list . "cleanup") | nindent 6 }}
  template:
    metadata:
      {{- include "kubelane.podMetadata" (list . "cleanup" dict) | nindent 6 }}
    spec:
      automountServiceAccountToken: false
      hostNetwork: true
      {{- include "kubelane.placement" (list . .Values.proxy "linux") | nindent 6 }}
      affinity:
        {{- include "kubelane.cleanupAffinity" (list . "proxy") | nindent 8 }}
      initContainers:
        - name: cleanup
          {{- include "kubelane.image" . | nindent 10 }}
          command: [/usr/local/bin/kubelane]
          args: [proxy, --cleanup]
          resources:
            requests: {cpu: 1m, memory: 8Mi}
          securityContext:
            {{- toYaml .Values.proxy.securityContext | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
      containers:
        - {{ include "kubelane.pause" . | indent 10 | trim }}
{{- end }}
