//! A cluster under load, which is taken through stages and probed after each.

use std::{
    collections::BTreeMap,
    thread,
    time::{Duration, Instant},
};

use kubelane_testbed::{PATIENCE, wait_within};

use crate::{
    client::{Client, Netns},
    load::{self, Load},
    probes::{self, Origin, Probe, Question},
    rig::{Mode, Node, Rig, SLOW},
    workload::{self, INGRESS_PORT, OUTSIDER, STRANGER, Server, TRUSTED, WEB_PORT},
};

/// A wrong answer does not end the test, which takes minutes: [`Self::finish`] reports them all.
pub struct Scene {
    /// By the nodes that their connections need.
    loads: BTreeMap<Vec<Node>, Load>,
    boots: BTreeMap<Node, Boot>,
    hub: Netns,
    mode: Mode,
    withdrawn: bool,
    /// When each began.
    stages: Vec<(Instant, &'static str)>,
    made: usize,
    faults: Vec<String>,
    pub rig: Rig,
}

/// What lasts until a node is rebooted.
struct Boot {
    node: Netns,
    pod: Netns,
    _servers: [Server; 2],
}

#[derive(Clone, Copy, Debug)]
pub enum Proxy {
    Stock,
    Kubelane,
}

impl Scene {
    /// Returns once kube-proxy has given every expected answer.
    pub fn start(mode: Mode) -> Option<Self> {
        let rig = Rig::start(mode)?;
        rig.shell(&Node::BOTH.map(workload::create).join("\n"));
        let mut scene = Self {
            loads: BTreeMap::new(),
            boots: Node::BOTH.map(|node| (node, Boot::attach(&rig, node))).into(),
            hub: rig.netns(&["hub"]),
            mode,
            withdrawn: false,
            stages: Vec::new(),
            made: 0,
            faults: Vec::new(),
            rig,
        };
        scene.stage("under kube-proxy", |scene| scene.wait_for(Proxy::Stock, &Node::BOTH));
        assert!(scene.faults.is_empty(), "the table is wrong:\n{}", scene.faults.join("\n"));
        Some(scene)
    }

    /// Takes the steps under load, and then asks every probe.
    pub fn stage(&mut self, name: &'static str, steps: impl FnOnce(&mut Self)) {
        let start = Instant::now();
        self.stages.push((start, name));
        steps(self);
        // Pods and EndpointSlices may still be on their way. The load sees any gap meanwhile.
        let deadline = Instant::now() + PATIENCE;
        let mut wrong = self.wrong_answers();
        while !wrong.is_empty() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(200));
            wrong = self.wrong_answers();
        }
        self.faults.extend(wrong.iter().map(|fault| format!("{name}: {fault}")));
        self.resume_load();
        println!("{name}: {} wrong answers, {:.0?}", wrong.len(), start.elapsed());
    }

    /// Waits until this proxy, and no other, has written its rules on the nodes.
    #[track_caller]
    pub fn wait_for(&self, proxy: Proxy, nodes: &[Node]) {
        for node in nodes {
            wait_until_served(proxy, *node, &self.boots[node].node);
        }
    }

    /// The pod network starts only once the proxy is ready, as one that needs a Service does.
    pub fn reboot(&mut self, nodes: &[Node]) {
        self.stop_load(|needed| needed.iter().any(|node| nodes.contains(node)));
        for node in nodes {
            self.boots.remove(node);
            self.rig.call(&["reboot", &node.to_string()]);
        }
        for node in nodes {
            wait_until_served(Proxy::Kubelane, *node, &self.rig.netns(&[&node.to_string()]));
            self.rig.call(&["network", &node.to_string()]);
        }
        for &node in nodes {
            self.boots.insert(node, Boot::attach(&self.rig, node));
            // Until its kubelet reports, the API server has the pods' state from before the boot.
            wait_within(SLOW, &format!("the pods of {node} to be reported"), || {
                let reported = self.rig.shell(&format!(
                    "kubectl get pods -A --field-selector=spec.nodeName={node} -o \
                     jsonpath='{{.items[*].status.conditions[?(@.type==\"Ready\")].status}}'"
                ));
                reported.split(' ').all(|ready| ready == "True").then_some(())
            });
        }
    }

    /// Wants the proxies' health ports to answer all through the steps.
    pub fn with_no_gap_in_health(&mut self, steps: impl FnOnce(&Self)) {
        let load = self.load(Node::BOTH.into_iter().flat_map(probes::health));
        steps(self);
        self.count(load);
    }

    /// Deletes a Service and revokes a client, on each node.
    pub fn withdraw(&mut self) {
        self.rig.shell(&Node::BOTH.map(probes::withdraw).join("\n"));
        self.withdrawn = true;
    }

    #[track_caller]
    pub fn finish(mut self) {
        self.stop_load(|_| true);
        println!("{} connections were made under load", self.made);
        assert!(self.faults.is_empty(), "\n{}", self.faults.join("\n"));
    }

    fn wrong_answers(&self) -> Vec<String> {
        let of = |node| {
            let withdrawable = probes::withdrawable(node, self.withdrawn);
            let host = probes::host(node, self.mode);
            [probes::near(node), probes::far(node), probes::health(node), host, withdrawable]
        };
        let check = |probe: Probe| {
            let answer = match probe.question {
                Question::Shell(commands) => self.rig.on(probe.node, commands).trim().into(),
                question => load::connect(&self.client(&probe), question),
            };
            let expected = &probe.expected;
            (answer != *expected).then(|| format!("{probe}: got {answer:?}, not {expected:?}"))
        };
        // Each drop takes a second to tell.
        thread::scope(|scope| {
            let probes = Node::BOTH.into_iter().flat_map(of).flatten();
            let checks = Vec::from_iter(probes.map(|probe| scope.spawn(|| check(probe))));
            checks.into_iter().filter_map(|check| check.join().unwrap()).collect()
        })
    }

    fn resume_load(&mut self) {
        let far = Vec::from_iter(Node::BOTH.into_iter().flat_map(probes::far));
        let near = Node::BOTH.map(|node| (vec![node], probes::near(node)));
        for (nodes, probes) in near.into_iter().chain([(Node::BOTH.into(), far)]) {
            if !self.loads.contains_key(&nodes) {
                self.loads.insert(nodes, self.load(probes));
            }
        }
    }

    fn load(&self, probes: impl IntoIterator<Item = Probe>) -> Load {
        Load::start(probes.into_iter().map(|probe| (self.client(&probe), probe)).collect())
    }

    fn stop_load(&mut self, is_affected: impl Fn(&[Node]) -> bool) {
        let stopped = Vec::from_iter(self.loads.extract_if(.., |nodes, _| is_affected(nodes)));
        stopped.into_iter().for_each(|(_, load)| self.count(load));
    }

    fn count(&mut self, load: Load) {
        let tally = load.stop();
        self.made += tally.made;
        for (loss, times) in tally.lost {
            let (began, stage) = self.stages.iter().rfind(|(at, _)| *at <= times[0]).unwrap();
            let (count, after) = (times.len(), times[0] - *began);
            self.faults.push(format!("{stage}: {loss}, {count} times, first after {after:.1?}"));
        }
    }

    fn client(&self, probe: &Probe) -> Client {
        match probe.from {
            Origin::Trusted => Client::at(&self.hub, TRUSTED),
            Origin::Outsider => Client::at(&self.hub, OUTSIDER),
            Origin::Stranger => Client::at(&self.hub, STRANGER),
            Origin::Node => Client::new(&self.boots[&probe.node].node),
            Origin::Pod => Client::new(&self.boots[&probe.node].pod),
        }
    }
}

impl Boot {
    /// Waits for the node's pods, and starts their servers.
    fn attach(rig: &Rig, node: Node) -> Self {
        let (name, web, ingress) = (node.to_string(), workload::web(node), workload::ingress(node));
        let pod = rig.netns(&[&name, &web]);
        let servers = [
            Server::start(&pod, web, WEB_PORT),
            Server::start(&rig.netns(&[&name, &ingress]), ingress, INGRESS_PORT),
        ];
        Self { node: rig.netns(&[&name]), pod, _servers: servers }
    }
}

#[track_caller]
fn wait_until_served(proxy: Proxy, node: Node, netns: &Netns) {
    let (client, at) = (Client::new(netns), |port: u16| ([127, 0, 0, 1], port).into());
    wait_within(SLOW, &format!("{proxy:?} to serve {node}"), || {
        let metrics = client.get(at(10249), "/metrics").ok()?;
        let is_kubelane = metrics.contains("\nkubelane_build_info");
        let is_sync = |line: &str| {
            line.starts_with("kubeproxy_sync_proxy_rules_last_timestamp_seconds{ip_family=\"IPv4\"")
                && !line.ends_with(" 0")
        };
        let serves = match proxy {
            Proxy::Stock => !is_kubelane && metrics.lines().any(is_sync),
            Proxy::Kubelane => is_kubelane && client.status(at(10256), "/readyz") == "200",
        };
        serves.then_some(())
    });
}
