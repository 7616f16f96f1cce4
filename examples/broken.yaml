# Three Services, each with a common mistake, for `kubelane explain --manifests`.
apiVersion: v1
kind: Node
metadata: { name: node-1 }
---
apiVersion: v1
kind: Node
metadata: { name: node-2 }
---
# Its only pod is not ready.
apiVersion: v1
kind: Service
metadata: { name: cart, namespace: shop }
spec:
  clusterIP: 10.96.0.21
  selector: { app: cart }
  ports: [{ name: http, port: 80 }]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: { name: cart-1, namespace: shop, labels: { kubernetes.io/service-name: cart } }
addressType: IPv4
ports: [{ name: http, port: 80 }]
endpoints:
  - addresses: [10.244.1.21]
    conditions: { ready: false, serving: false }
    nodeName: node-1
    targetRef: { kind: Pod, name: cart-a }
---
# Its slice, written by hand, has another name for the port.
apiVersion: v1
kind: Service
metadata: { name: db, namespace: shop }
spec:
  clusterIP: 10.96.0.22
  ports: [{ name: sql, port: 5432 }]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: { name: db-1, namespace: shop, labels: { kubernetes.io/service-name: db } }
addressType: IPv4
ports: [{ name: postgres, port: 5432 }]
endpoints:
  - addresses: [192.0.2.50]
---
# Its node port keeps outside clients to local pods, and node-2 has none.
apiVersion: v1
kind: Service
metadata: { name: front, namespace: shop }
spec:
  type: NodePort
  clusterIP: 10.96.0.23
  externalTrafficPolicy: Local
  selector: { app: front }
  ports: [{ name: http, port: 80, nodePort: 30080 }]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: { name: front-1, namespace: shop, labels: { kubernetes.io/service-name: front } }
addressType: IPv4
ports: [{ name: http, port: 80 }]
endpoints:
  - addresses: [10.244.1.23]
    nodeName: node-1
    targetRef: { kind: Pod, name: front-a }
