//! The provider between a cluster in memory and the simulator, and a loop that stands in for the
//! controller's.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use kubelane_controller::{
    AddressKind, Batch, CloudConfig, Cluster, Intent, Node, Outcome, Permit, PoolSyncOutcome,
    Provider, Reconciler, Report, Reporter, Service,
};
use kubelane_testbed::arm::{Arm, Behaviour, Call, Cloud, Resource};
use serde_json::{Value, json};
use tokio::{runtime::Runtime, sync::watch, time::sleep};

use crate::{
    Azure, names, observe::read_for, observed::Observed, plan::pool_sync, reconcile::SyncTimeouts,
    status::published,
};

pub struct Rig {
    pub arm: Arm,
    pub cluster: Cluster,
    /// Added to the simulator's `azure.json` at the next restart.
    pub settings: Value,
    pub azure: Azure,
    pub runtime: Runtime,
    /// The last one of each Service, by name.
    pub answers: BTreeMap<String, Outcome>,
    /// Such as `web: Reason: message`, one a line.
    pub warnings: String,
    /// The Services for which the provider has asked for another pass.
    pub requeues: Vec<String>,
    pub refuses_annotations: bool,
    /// Whether each batch is told that other Services are due.
    pub has_backlog: bool,
    /// Whether a report came after which the controller runs pool sync.
    pub wants_pool_sync: bool,
}

impl Rig {
    /// With a scale set `pool` of three nodes.
    pub fn new(settings: Value) -> Self {
        let mut rig = Self::empty(Behaviour::default(), settings);
        rig.add_nodes(|cloud| cloud.add_scale_set("pool", 3));
        rig
    }

    pub fn empty(behaviour: Behaviour, settings: Value) -> Self {
        let arm = Arm::start(Behaviour { limits: None, poll_after: Some(0), ..behaviour });
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let cluster = Cluster { name: "k".into(), default_class: true, ..Cluster::default() };
        let azure = load(&arm, &settings);
        let (answers, warnings, requeues, refuses_annotations) = Default::default();
        Self {
            arm,
            cluster,
            settings,
            azure,
            runtime,
            answers,
            warnings,
            requeues,
            refuses_annotations,
            has_backlog: false,
            wants_pool_sync: false,
        }
    }

    pub fn restart(&mut self) {
        self.azure = load(&self.arm, &self.settings);
    }

    pub fn add_nodes(&mut self, make: impl FnOnce(&mut Cloud) -> Vec<Value>) {
        for node in self.arm.with(make) {
            let ips = node["status"]["addresses"].items().iter();
            let ips = ips.filter_map(|entry| entry["address"].text().parse().ok());
            Arc::make_mut(&mut self.cluster.reporting).insert(node["metadata"].name().into());
            self.cluster.nodes.push(Arc::new(Node {
                name: node["metadata"].name().into(),
                provider_id: node["spec"]["providerID"].text().into(),
                addresses: ips.map(|ip| (AddressKind::Internal, ip)).collect(),
                ..Node::default()
            }));
        }
    }

    pub fn node(&mut self, index: usize) -> &mut Node {
        Arc::make_mut(&mut self.cluster.nodes[index])
    }

    pub fn add(&mut self, service: Service) {
        let created = self.cluster.services.last().map_or(0, |last| last.created + 1);
        self.cluster.services.push(Arc::new(Service { created, ..service }));
    }

    pub fn has(&self, name: &str) -> bool {
        self.cluster.services.iter().any(|service| service.name.name() == name)
    }

    pub fn service(&mut self, name: &str) -> &mut Service {
        Arc::make_mut(self.cluster.services.iter_mut().find(|s| s.name.name() == name).unwrap())
    }

    /// Adds a Service, and gives its address.
    #[track_caller]
    pub fn serve(&mut self, service: Service) -> String {
        let name = service.name.name().to_owned();
        self.add(service);
        self.settle();
        assert!(self.is_ready(&name), "{:?}", self.answers[&name]);
        self.addresses(&name).remove(0)
    }

    #[track_caller]
    pub fn remove(&mut self, name: &str) {
        self.service(name).intent = Intent::Remove;
        self.settle();
        assert_eq!(self.answers[name], Outcome::Removed);
    }

    /// Runs batches and pool sync until nothing more lands. Returns the writes that did.
    #[track_caller]
    pub fn settle(&mut self) -> Vec<String> {
        let landed = |call: &Call| call.is_write() && call.status < 300;
        let start = self.arm.count(Call::is_write);
        for _ in 0..12 {
            let (before, answers) = (self.arm.count(landed), self.answers.clone());
            self.batch(|_| true);
            _ = self.sync_pools();
            if self.arm.count(landed) == before && self.answers == answers {
                return self.arm.writes()[start..]
                    .iter()
                    .filter(|c| landed(c))
                    .map(Call::summary)
                    .collect();
            }
        }
        panic!("it does not settle: {:#?}", self.answers);
    }

    pub fn batch(&mut self, is_due: impl Fn(&str) -> bool) {
        let mut services = self.cluster.services.clone();
        services.retain(|service| service.intent != Intent::Leave && is_due(service.name.name()));
        if !services.is_empty() {
            self.run(services, async |azure, batch| azure.reconcile(batch).await);
        }
    }

    /// Runs batches until `is_done`. Our runtime runs only while it is blocked on, and a batch that
    /// makes way at once never yields, so writes in the background get a moment after each.
    #[track_caller]
    pub fn batch_until(&mut self, is_due: impl Fn(&str) -> bool, is_done: impl Fn(&Self) -> bool) {
        for _ in 0..1000 {
            self.batch(&is_due);
            self.idle();
            if is_done(self) {
                return;
            }
        }
        panic!("the batches do not get there: {:#?}", self.answers);
    }

    /// Whether an operation is running in the simulator.
    pub fn is_busy(&self) -> bool {
        !self.arm.with(|cloud| cloud.is_idle())
    }

    pub fn is_waiting(&self, name: &str) -> bool {
        matches!(self.answers.get(name), Some(Outcome::Waiting { .. }))
    }

    pub fn sync_pools(&mut self) -> Result<PoolSyncOutcome, String> {
        let result = self.run(Vec::new(), async |azure, batch| azure.sync_pools(batch).await);
        result.ok_or("killed")?.map_err(|error| error.to_string())
    }

    /// The members that would leave their pools after the time of grace.
    pub fn nodeless(&self) -> BTreeSet<String> {
        let ((config, arm), mut observed) = (self.azure.current(), Observed::default());
        let plan = read_for(&arm, &config.settings, &self.cluster, &mut observed, pool_sync::plan);
        self.runtime.block_on(plan).unwrap().report.nodeless
    }

    /// Lets the operations that the provider has left running go on for a moment.
    pub fn idle(&self) {
        self.runtime.block_on(async { sleep(Duration::from_millis(50)).await });
    }

    /// The process is killed, and starts again, as soon as the simulator holds a request.
    fn run<T>(
        &mut self,
        services: Vec<Arc<Service>>,
        work: impl AsyncFnOnce(&Azure, Batch) -> T,
    ) -> Option<T> {
        let (reporter, mut reports) =
            if self.refuses_annotations { Reporter::refusing() } else { Reporter::channel() };
        let has_backlog = self.has_backlog;
        let reporter = reporter.with_backlog(move || has_backlog);
        let (cluster, permit) = (Arc::new(self.cluster.clone()), Permit::new(|| Ok(())));
        let batch = Batch { services, cluster, permit, reporter };
        let result = self.runtime.block_on(async {
            let held = async {
                while !self.arm.is_holding() {
                    sleep(Duration::from_millis(10)).await;
                }
            };
            tokio::select! {
                result = work(&self.azure, batch) => Some(result),
                () = held => None,
            }
        });
        std::iter::from_fn(|| reports.try_recv().ok()).for_each(|report| self.hear(report));
        if result.is_none() {
            self.restart();
            self.idle();
            self.arm.heal();
        }
        result
    }

    fn hear(&mut self, report: Report) {
        let services = &mut self.cluster.services;
        let index = |uid: &str| services.iter().position(|service| service.uid == uid);
        let name =
            |uid: &str| index(uid).map_or("", |index| services[index].name.name()).to_owned();
        match report {
            Report::Warn { uid, reason, message } => {
                self.warnings += &format!("{}: {reason}: {message}\n", name(&uid));
            }
            Report::Changing(_) | Report::SyncPools => self.wants_pool_sync = true,
            Report::Requeue { uid, .. } => self.requeues.push(name(&uid)),
            Report::Annotate { uid, key, value } if !self.refuses_annotations => {
                let index = index(&uid).unwrap();
                let annotations = &mut Arc::make_mut(&mut services[index]).annotations;
                annotations.remove(&key);
                annotations.extend(value.map(|value| (key, value)));
            }
            Report::Answer { uid, outcome } => {
                let (index, name) = (index(&uid).unwrap(), name(&uid));
                match &outcome {
                    Outcome::Ready(ingress) => {
                        Arc::make_mut(&mut services[index]).ingress.clone_from(ingress);
                    }
                    Outcome::Removed => drop(services.remove(index)),
                    _ => {}
                }
                self.answers.insert(name, outcome);
            }
            _ => {}
        }
    }

    pub fn is_ready(&self, name: &str) -> bool {
        matches!(self.answers.get(name), Some(Outcome::Ready(_)))
    }

    #[track_caller]
    pub fn failure(&self, name: &str) -> &str {
        match &self.answers[name] {
            Outcome::Failed { message, .. } => message,
            other => panic!("{name} should have failed: {other:?}"),
        }
    }

    pub fn addresses(&mut self, name: &str) -> Vec<String> {
        published(self.service(name)).map(|address| address.to_string()).collect()
    }

    pub fn prefix(&mut self, name: &str) -> String {
        names::prefix(self.service(name))
    }

    pub fn names(&self, kind: &str) -> Vec<String> {
        self.arm.with(|cloud| cloud.all(kind)).iter().map(|one| one.name().into()).collect()
    }

    /// The names of the Service's load balancing rules.
    pub fn rules(&self, prefix: &str) -> Vec<String> {
        let balancers = self.arm.with(|cloud| cloud.all("loadBalancers"));
        let rules = balancers.iter().flat_map(|balancer| balancer.list("loadBalancingRules"));
        rules.map(|rule| rule.name().to_owned()).filter(|name| name.starts_with(prefix)).collect()
    }

    /// The places in the cluster's list of the nodes in a balancer's pool `k`.
    pub fn members(&self, balancer: &str) -> Vec<usize> {
        let pool = self.arm.get(&format!("loadBalancers/{balancer}/backendAddressPools/k"));
        let interfaces = pool.list("backendIPConfigurations").iter();
        let by_interface =
            interfaces.map(|one| self.arm.get(one.id()).at("privateIPAddress").clone());
        let by_address =
            pool.list("loadBalancerBackendAddresses").iter().map(|one| one.at("ipAddress").clone());
        let all: Vec<_> = by_interface.chain(by_address).collect();
        let is_member = |node: &Node| all.contains(&json!(node.addresses[0].1));
        (0..self.cluster.nodes.len())
            .filter(|index| is_member(&self.cluster.nodes[*index]))
            .collect()
    }

    /// The sources that any rule lets in at a port of an address.
    pub fn sources(&self, address: &str, port: u16) -> Vec<String> {
        let values = |rule: &Value, one: &str, several: &str| -> Vec<String> {
            let all = rule.list(several).iter().chain([rule.at(one)]);
            all.filter_map(Value::as_str).map(Into::into).collect()
        };
        let group = self.arm.get(GROUP);
        let rules = group.list("securityRules").iter().filter(|rule| {
            rule.at("access") == "Allow"
                && values(rule, "destinationAddressPrefix", "destinationAddressPrefixes")
                    .contains(&address.into())
                && values(rule, "destinationPortRange", "destinationPortRanges")
                    .contains(&port.to_string())
        });
        rules
            .flat_map(|rule| values(rule, "sourceAddressPrefix", "sourceAddressPrefixes"))
            .collect()
    }

    #[track_caller]
    pub fn assert_bare(&self) {
        for kind in ["loadBalancers", "publicIPAddresses", "privateLinkServices"] {
            assert_eq!(self.names(kind), [""; 0], "{kind}");
        }
        assert_eq!(self.arm.get(GROUP).list("securityRules"), [Value::Null; 0]);
    }

    /// A balancer as an installer makes it, whose pool has the name of ours.
    pub fn install(&self, name: &str, interfaces: &[&str]) {
        self.arm.with(|cloud| cloud.add_api_balancer(name, "k", interfaces));
    }

    pub fn open(&self, name: &str, priority: u16, address: &str, port: u16) {
        self.arm.with(|cloud| cloud.open_port(name, priority, address, port));
    }
}

pub fn push(resource: &mut Value, list: &str, name: &str, properties: Value) {
    let child = json!({ "name": name, "properties": properties });
    resource.set(list, [resource.list(list), &[child]].concat());
}

pub fn standard_ip() -> Value {
    json!({ "sku": { "name": "Standard" }, "properties": { "publicIPAllocationMethod": "Static" } })
}

pub fn by_address() -> Value {
    json!({ "loadBalancerBackendPoolConfigurationType": "nodeIP" })
}

/// The balancers `k` and `b`, for the scale sets `pool` and `extra`.
pub fn several() -> Value {
    let mut settings = by_address();
    settings["multipleStandardLoadBalancerConfigurations"] =
        json!([{ "name": "k", "primaryVMSet": "pool" }, { "name": "b", "primaryVMSet": "extra" }]);
    settings
}

fn load(arm: &Arm, settings: &Value) -> Azure {
    let mut all = arm.config();
    (all["cloudProviderBackoff"], all["cloudProviderBackoffDuration"]) =
        (true.into(), 0.001.into());
    all.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    let text = watch::channel(all.to_string()).1;
    let mut azure = Azure::load(CloudConfig::Secret { name: "azure.json".into(), text }).unwrap();
    // A busy machine must not change what is written.
    azure.timeouts =
        SyncTimeouts { grace: LONG, stall: LONG, pause: SHORT, pools: LONG, machines: LONG };
    azure
}

pub const LONG: Duration = Duration::from_secs(3600);
pub const SHORT: Duration = Duration::from_millis(20);
pub const GROUP: &str = "networkSecurityGroups/nodes";
pub const SLOW: Duration = Duration::from_secs(45);
