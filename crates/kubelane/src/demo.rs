//! A small cluster in private namespaces, with the real proxy and real packets.
//!
//! Nothing that it makes has a name in any file system, and the kernel ends the proxy with it.
//! So there is nothing to clean up, however it ends.

mod example;
mod load;
mod network;
mod proxy;
mod screen;

use std::{
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use kubelane_explain::terminal::Look;
use kubelane_sandbox::Namespace;

use self::{example::Example, load::Load, network::Network, proxy::Proxy, screen::Screen};

/// Must be called before any thread starts.
pub fn command(arguments: &[String]) -> Result<()> {
    match arguments.first().map(String::as_str) {
        None => run(),
        Some("--help" | "-h") => crate::print(HELP),
        Some(other) => bail!("demo takes no arguments, but was given {other:?}"),
    }
}

fn run() -> Result<()> {
    let start = Instant::now();
    let example = Example::built_in();
    let network = Network::build(&example)?;
    let screen = Screen::new(&example);
    screen.introduce(&example)?;

    let launched = Instant::now();
    let proxy = Proxy::start(&network.node, &example)?;
    let mut demo = Demo { example, network, proxy, screen };
    let outcome = demo.play(launched);
    // A dead proxy explains any other failure.
    let outcome = demo.proxy.check_alive().and(outcome);
    let connections = outcome.inspect_err(|_| demo.proxy.show_log())?;
    demo.screen.conclude(connections, start.elapsed())
}

struct Demo {
    example: Example,
    network: Network,
    proxy: Proxy,
    screen: Screen,
}

impl Demo {
    /// Returns the number of connections. The first that fails is an error.
    fn play(&mut self, launched: Instant) -> Result<usize> {
        self.proxy.wait_until_ready()?;
        self.screen.passed("The proxy is ready", launched.elapsed(), "after it was started")?;

        let Example { node_ip, cluster_ip, node_port, load_balancer, .. } = self.example;
        let (pod, outside) = (self.network.client_pod.clone(), self.network.outside.clone());
        self.screen.start_tour()?;
        let toured = self.visit("pod", &pod, "cluster IP", cluster_ip, network::CLIENT_POD)?
            + self.visit("outside", &outside, "node port", node_port, node_ip)?
            + self.visit("outside", &outside, "load balancer", load_balancer, node_ip)?;
        let under_load = pod.enter(|| self.retire_a_pod())??;
        self.explain()?;
        Ok(toured + under_load)
    }

    /// Asks on the node, so that the answer is checked against its kernel.
    fn explain(&self) -> Result<()> {
        let service = &self.example.service_name;
        self.screen.start_explanation(service)?;
        let arguments = [vec![service.clone(), "--".into()], self.proxy.flags.clone()].concat();
        let ask = || kubelane_explain::run("kubelane explain", &arguments, &[], Look::of_stdout());
        crate::print(&self.network.node.enter(ask)??)
    }

    /// Every pod must answer at the frontend `to`, and see the connection come from `source`.
    fn visit(
        &self,
        origin: &str,
        from: &Namespace,
        kind: &str,
        to: SocketAddr,
        source: IpAddr,
    ) -> Result<usize> {
        let mut load = Load::new(to, &self.network.pods);
        from.enter(|| load.send(TOUR))??;
        if let Some(answer) = load.answers.iter().find(|answer| answer.source != source) {
            bail!("a connection to {to} came from {}, not {source}", answer.source);
        }
        let counts: Vec<_> = (0..self.example.pods.len()).map(|pod| load.count(pod)).collect();
        self.screen.visited(origin, kind, to, &counts, source)?;
        ensure!(!counts.contains(&0), "a pod got none of {TOUR} connections to {to}");
        Ok(load.answers.len())
    }

    /// Does to the last pod what Kubernetes does when it is deleted, while connections flow.
    fn retire_a_pod(&mut self) -> Result<usize> {
        let pod = self.example.pods.len() - 1;
        let name = self.example.pods[pod].name.clone();
        self.screen.start_retirement(&name)?;
        let mut load = Load::new(self.example.cluster_ip, &self.network.pods);
        let held = load.hold(pod)?;
        load.send(STEADY)?;

        let before = self.proxy.progress()?;
        self.example.drain(pod);
        self.proxy.publish(&self.example)?;
        let (saved, drained_at) = (Instant::now(), load.answers.len());
        load.outlast(pod, STEADY).with_context(|| format!("while waiting for {name} to drain"))?;
        let served = load.count(pod);
        let last = load.answers.iter().rfind(|answer| answer.pod == pod);
        let took = last.map_or(Duration::ZERO, |last| last.at.saturating_duration_since(saved));
        let drained = self.proxy.progress()?;

        self.example.remove(pod);
        self.proxy.publish(&self.example)?;
        let removed_at = load.answers.len();
        while self.proxy.progress()?.changes == drained.changes {
            load.send(STEADY / 10).with_context(|| format!("while removing {name}"))?;
        }
        load.send(STEADY / 2)?;
        held.exchange().with_context(|| format!("an open connection to {name} was cut"))?;
        self.network.unplug(&name)?;
        load.send(STEADY / 2)?;
        ensure!(load.count(pod) == served, "{name} got a connection after it had drained");

        self.screen.chart(&load.answers, &[(drained_at, "drain"), (removed_at, "remove")])?;
        let applied = drained.syncing.saturating_sub(before.syncing);
        self.screen.passed("The proxy applied the drain", applied, "after reading it")?;
        let polled = "after the edit (files are polled)";
        self.screen.passed(&format!("{name} got its last connection"), took, polled)?;
        self.screen.note(&format!("A connection already open to {name} went on working"))?;
        Ok(load.answers.len())
    }
}

const HELP: &str = "\
Try the node proxy on a small cluster, with real packets.

Usage: kubelane demo

It builds a node and its pods in private namespaces, runs \"kubelane proxy\" there, and drains and
removes a pod under load. Then it runs \"kubelane explain\" on the node.
It needs no root, touches nothing else and takes a few seconds.
The exit status is 0 only if every connection was answered as it should be.
";

/// Connections to each frontend. One pod in three misses them all once in 10^52 runs.
const TOUR: usize = 300;
/// Connections that show a state to have lasted.
const STEADY: usize = 800;
