apiVersion: v2
name: kubelane
description: Kubernetes Service load balancing, in place of kube-proxy and of the OpenStack and Azure load balancer controllers
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
keywords: [kube-proxy, nftables, load-balancer, openstack, azure]
