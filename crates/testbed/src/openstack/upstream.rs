//! Builds by direct calls what cloud-provider-openstack leaves in the cloud for a Service.

use serde_json::{Value, json};

use super::{Project, Rig, items, text};

#[derive(Clone)]
pub struct Upstream {
    /// The balancer's name, which its children's names end in.
    pub name: String,
    pub tags: Vec<String>,
    /// The name and address of each node.
    pub members: Vec<(String, String)>,
    /// Of the VIP and the members.
    pub subnet: String,
    pub monitored: bool,
    pub floating: bool,
    /// As with `provider-requires-serial-api-calls`.
    pub serial: bool,
    cluster: String,
    service: Value,
}

impl Upstream {
    /// `service` comes from the API server, with its UID and node ports.
    pub fn new(cluster: &str, service: Value, members: Vec<(String, String)>) -> Self {
        let [namespace, name] = ["namespace", "name"].map(|key| text(&service["metadata"][key]));
        let name = format!("kube_service_{cluster}_{namespace}_{name}");
        let (tags, cluster) = (vec![name.clone()], cluster.into());
        Self {
            name,
            tags,
            members,
            subnet: Rig::shared().setting("SUBNET_V4_ID").into(),
            monitored: false,
            floating: true,
            serial: false,
            cluster,
            service,
        }
    }

    /// Named as the oldest releases did.
    pub fn legacy(mut self) -> Self {
        self.name = format!("a{}", text(&self.service["metadata"]["uid"]).replace('-', ""));
        self.name.truncate(32);
        self
    }

    pub fn with(mut self, adjust: impl FnOnce(&mut Self)) -> Self {
        adjust(&mut self);
        self
    }

    /// Returns the balancer's [tree](Project::tree).
    pub fn build(&self, project: &Project) -> Value {
        let origin = format!("external service {} from cluster {}", self.key(), self.cluster);
        let mut balancer = json!({
            "name": self.name, "description": format!("Kubernetes {origin}"), "tags": self.tags,
            "provider": "amphora", "vip_subnet_id": self.subnet,
        });
        if !self.serial {
            balancer["listeners"] = self.listeners().collect();
        }
        let id = project.add("loadbalancers", balancer);
        if self.serial {
            self.add_children(project, &id);
        }
        if self.floating {
            let address = json!({
                "floating_network_id": Rig::shared().setting("PUBLIC_NETWORK_ID"),
                "port_id": project.show("loadbalancers", &id)["vip_port_id"],
                "description": format!("Floating IP for Kubernetes {origin}"),
            });
            project.add("floatingips", address);
        }
        project.settled_tree(&id)
    }

    /// Joins another's balancer, and returns its tree.
    pub fn share(&self, project: &Project, id: &str) -> Value {
        self.add_children(project, id);
        let theirs = project.show("loadbalancers", id);
        let tags = items(&theirs["tags"]).iter().map(text).chain(self.tags.clone());
        project.update("loadbalancers", id, json!({"tags": tags.collect::<Value>()}));
        project.settled_tree(id)
    }

    /// As with `manage-security-groups`. `ports` are the nodes' ports in Neutron.
    pub fn add_security_group(&self, project: &Project, ports: &[String]) {
        let (key, uid) = (self.key(), text(&self.service["metadata"]["uid"]));
        let description =
            format!("Security Group for {key} Service LoadBalancer in cluster {}", self.cluster);
        let name = format!("lb-sg-{uid}-{}", key.replace('/', "-"));
        let group =
            project.add("security-groups", json!({"name": name, "description": description}));
        for rule in items(&project.show("security-groups", &group)["security_group_rules"]) {
            project.remove("security-group-rules", &text(&rule["id"]));
        }
        let spec = &self.service["spec"];
        let open = items(&spec["ports"]).iter().map(|p| (text(&p["protocol"]), &p["nodePort"]));
        let open = open.chain(spec.get("healthCheckNodePort").map(|port| ("TCP".into(), port)));
        for (protocol, port) in open {
            let rule = json!({
                "security_group_id": group, "direction": "ingress", "ethertype": "IPv4",
                "protocol": protocol.to_lowercase(), "remote_ip_prefix": "10.6.0.0/16",
                "port_range_min": port, "port_range_max": port,
            });
            project.add("security-group-rules", rule);
        }
        for port in ports {
            let mut groups = items(&project.show("ports", port)["security_groups"]).to_vec();
            groups.push(group.clone().into());
            project.update("ports", port, json!({"security_groups": groups}));
        }
    }

    fn add_children(&self, project: &Project, balancer: &str) {
        for mut listener in self.listeners() {
            let mut pool = take(&mut listener, "default_pool");
            let (members, mut monitor) =
                (take(&mut pool, "members"), take(&mut pool, "healthmonitor"));
            listener["loadbalancer_id"] = balancer.into();
            pool["listener_id"] = project.add("listeners", listener).into();
            let pool = project.add("pools", pool);
            let path = format!("pools/{pool}/members");
            if self.serial {
                items(&members).iter().for_each(|member| _ = project.add(&path, member.clone()));
            } else {
                project.demand("PUT", &path, json!({"members": members}));
            }
            if self.monitored {
                monitor["pool_id"] = pool.into();
                project.add("healthmonitors", monitor);
            }
        }
    }

    fn listeners(&self) -> impl Iterator<Item = Value> {
        let spec = &self.service["spec"];
        let ranges = spec.get("loadBalancerSourceRanges").cloned().unwrap_or(json!(["0.0.0.0/0"]));
        items(&spec["ports"]).iter().enumerate().map(move |(index, port)| {
            json!({
                "name": format!("listener_{index}_{}", self.name), "tags": self.tags,
                "protocol": port["protocol"], "protocol_port": port["port"],
                "connection_limit": -1, "allowed_cidrs": ranges,
                "timeout_client_data": 50000, "timeout_member_data": 50000,
                "timeout_member_connect": 5000, "timeout_tcp_inspect": 0,
                "default_pool": self.pool(index, port),
            })
        })
    }

    fn pool(&self, index: usize, port: &Value) -> Value {
        let check = self.service["spec"].get("healthCheckNodePort").filter(|_| self.monitored);
        let member = |(name, address): &(String, String)| {
            let mut member = json!({"address": address, "protocol_port": port["nodePort"]});
            if self.serial {
                member["name"] = format!("member_{name}_{address}_{}", port["nodePort"]).into();
            } else {
                member["name"] = name.as_str().into();
                member["subnet_id"] = self.subnet.as_str().into();
                member["monitor_port"] = json!(check);
            }
            member
        };
        let mut pool = json!({
            "name": format!("pool_{index}_{}", self.name), "protocol": port["protocol"],
            "lb_algorithm": "ROUND_ROBIN",
            "members": self.members.iter().map(member).collect::<Value>(),
        });
        if self.monitored {
            let mut monitor = json!({
                "name": format!("monitor_{index}_{}", self.name),
                "type": if port["protocol"] == "UDP" { "UDP-CONNECT" } else { "TCP" },
                "delay": 5, "timeout": 3, "max_retries": 1, "max_retries_down": 3,
            });
            if check.is_some() {
                (monitor["type"], monitor["url_path"]) = ("HTTP".into(), "/healthz".into());
                (monitor["http_method"], monitor["expected_codes"]) = ("GET".into(), "200".into());
            }
            pool["healthmonitor"] = monitor;
        }
        pool
    }

    fn key(&self) -> String {
        ["namespace", "name"].map(|key| text(&self.service["metadata"][key])).join("/")
    }
}

fn take(object: &mut Value, key: &str) -> Value {
    object.as_object_mut().and_then(|object| object.remove(key)).unwrap_or_default()
}
