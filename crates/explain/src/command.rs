//! `kubelane explain`, from its arguments to its text.

use std::{collections::HashMap, env, time::Duration};

use kubelane_model::Reason;
use kubelane_proxy::{
    check::{Comparison, check, check_node},
    config::Config,
    running,
};

use crate::{
    analysis::{
        Explainer, Prober, add_hashed_backends, apply_ejections, cloud_findings,
        data_plane_finding, obstacle_finding,
    },
    error::Error,
    facts::{ProxySettings, ServiceFacts},
    options::{Options, Owner, help},
    probe,
    read::{CloudProvider, ClusterReader, ClusterSource, Matches, NodeChoice, Wanted},
    report::{Check, NotChecked, PathReason, Report, ServiceReport, VERSION},
    show,
    terminal::{Look, Progress},
    wording::sentence,
};

/// Gives what to print. `name` is how the command was started, such as `kubelane explain`.
pub fn run(
    name: &str,
    arguments: &[String],
    clouds: &[CloudProvider],
    look: Look,
) -> Result<String, Error> {
    let Some(options) = Options::parse(arguments)? else { return Ok(help(name)) };
    let report = block_on(report(&options, clouds))??;
    Ok(match options.target {
        _ if options.json => show::json(&report),
        Some(_) => show::tree(&report, look),
        None => show::table(&report, |service| options.follow_up(name, service), look),
    })
}

/// The names in the cluster that these arguments lead to. None on any failure, or after a short wait.
pub fn completions(arguments: &[String], wanted: Wanted, typed: &str) -> Option<Vec<String>> {
    let options = Options::parse(arguments).ok()??;
    // Reading a pipe or the terminal would hang the shell.
    let are_files = options.manifests.iter().all(|path| path.is_file() || path.is_dir());
    if !are_files || (wanted == Wanted::Service && options.target.is_some()) {
        return None;
    }
    let given = ProxySettings::from_flags(&options).ok()?;
    let mut source = ClusterSource::choose(&options, &given.config).ok()?;
    if let ClusterSource::Server(settings) = &mut source {
        settings.idle_limit = COMPLETION_LIMIT;
    }
    let progress = Progress::hidden();
    let read = async {
        let reader = ClusterReader::open(&source, options.namespace.as_deref(), &progress).await;
        Some(reader.ok()?.completions(wanted, typed).await)
    };
    block_on(async { tokio::time::timeout(COMPLETION_LIMIT, read).await }).ok()?.ok()?
}

fn block_on<T>(work: impl Future<Output = T>) -> Result<T, Error> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    Ok(runtime.map_err(Error::Runtime)?.block_on(work))
}

async fn report(options: &Options, clouds: &[CloudProvider]) -> Result<Report, Error> {
    let mut cloud = None;
    if let Some(name) = &options.cloud_provider {
        let provider = CloudProvider::find(clouds, name)?;
        let config = kubelane_controller::Config::of_flags(&options.flags_of(Owner::Controller))?;
        cloud = Some((provider, config));
    }
    let progress = Progress::start("Connecting");
    let given = ProxySettings::from_flags(options)?;
    let reads_files = !options.manifests.is_empty() || !given.config.manifests.is_empty();
    let running = if options.live.unwrap_or(!reads_files) { running::config().await } else { None };
    let source = ClusterSource::choose(options, &given.config)?;
    let reader = ClusterReader::open(&source, options.namespace.as_deref(), &progress).await?;
    let found = reader.search(options.target.as_ref(), options.namespace.as_deref()).await;
    let mut found = found
        .map_err(|error| error.despite(&reader.assumptions.take(), &reader.not_checked.take()))?;
    found.filter.from = options.from;
    if let Some(pod) = &options.from_pod {
        reader.add_client(&mut found, pod).await?;
    }
    let is_beside_proxy = running.is_some();
    let choice = reader.choose_nodes(options, given, running, &found).await?;
    if options.target.is_some() || options.namespace.is_some() {
        reader.add_pooled_services(&mut found, choice.settings.config.scheduler).await?;
    }
    let mut prober = None;
    if options.probe {
        let is_in_pod = env::var_os("KUBERNETES_SERVICE_HOST").is_some();
        let is_in_cluster = choice.is_here || is_beside_proxy || is_in_pod;
        let node_ips = reader.node_ips(&choice, &found).await?;
        prober = Some(Prober { is_in_cluster, is_the_node: choice.is_here, node_ips });
    }

    progress.say("Tracing the paths");
    let mut not_checked = reader.not_checked.take();
    not_checked.extend(not_asked_for(options, &choice, &found));
    let filter = found.filter;
    let claimants = found.services.iter().map(|facts| &facts.service).chain(&found.conflicting);
    let checked = found.services.len();
    // Each of thousands of findings may hold on thousands of nodes.
    let named = if checked == 1 { usize::MAX } else { MAX_NAMED_NODES };
    let explainer = Explainer::new(claimants, &choice.nodes, named, &choice.settings, &filter);
    let (shown, mut services) = (choice.shown.as_ref(), Vec::new());
    for facts in found.services {
        let mut service = explainer.explain(&facts, shown);
        if let Some((provider, config)) = cloud.as_ref().filter(|_| facts.is_load_balancer()) {
            progress.say("Asking the cloud");
            let (hops, plan) = provider.trace(config.clone(), &source, &facts).await?;
            service.findings.extend(cloud_findings(&hops, &plan));
            service.cloud = Some(hops);
        }
        service.findings.shrink_to_fit();
        services.push(service);
    }
    if choice.is_live {
        progress.say("Reading this node's rules");
        compare_with_data_plane(&mut services);
        // The first follows from the proxy's settings. Nothing ties the second to a Service, and
        // any Service may have had a node port.
        if services.iter().any(|service| service.differences.is_some()) {
            let what = "Masquerading, and node ports that are left over";
            not_checked.push(Check::Node.not_made(what, "a dry run on this node compares them."));
        }
        not_checked.extend(add_obstacles(&mut services, &choice.settings.config));
    }
    if let Some(prober) = &prober {
        progress.say("Probing");
        not_checked.extend(prober.plan(&mut services));
        probe::send(services.iter_mut().flat_map(|service| service.probes.iter_mut().flatten()));
        not_checked.extend(services.iter_mut().flat_map(|service| prober.judge(service)));
    }
    for service in &mut services {
        service.findings.sort_by_key(|finding| finding.severity);
    }
    if options.target.is_some() {
        // Of two Services that claim an address, the one that gets the traffic comes first.
        services.sort_by_key(|service| service.paths().next().is_none());
    } else {
        services.retain(|service| !service.findings.is_empty());
    }
    if let Some(client) = filter.source().filter(|_| options.target.is_some() || options.json) {
        services.iter_mut().for_each(|it| add_hashed_backends(it, client, filter.source_port()));
    }

    let has_ports = services.iter().any(|service| !service.ports.is_empty());
    let no_endpoints = PathReason::Backends(Reason::NoEndpoints);
    let settings_matter =
        services.iter().flat_map(ServiceReport::paths).any(|path| path.reason != no_endpoints);
    let mut assumptions = if has_ports { choice.assumptions(settings_matter) } else { Vec::new() };
    assumptions.extend(reader.assumptions.take());
    not_checked.sort_by(|a, b| (a.code, &a.what, &a.why).cmp(&(b.code, &b.what, &b.why)));
    not_checked.dedup();
    let detects_pods = shown.is_some_and(|node| node.profile.capabilities.by_origin);
    Ok(Report {
        version: VERSION,
        node: shown.and_then(|node| node.describe()),
        source: filter.source(),
        source_port: filter.source_port(),
        settings: choice.settings.describe().filter(|_| settings_matter && detects_pods),
        assumptions,
        not_checked,
        endpoint: found.endpoint,
        checked,
        services,
    })
}

/// The checks that take another flag or another host, and those that are never made.
fn not_asked_for(options: &Options, choice: &NodeChoice, found: &Matches) -> Vec<NotChecked> {
    let mut list = vec![Check::Policies.not_made("NetworkPolicy and DNS", "they are never read.")];
    if options.cloud_provider.is_none() && found.services.iter().any(|it| it.is_load_balancer()) {
        let why = match options.target {
            Some(_) => "on OpenStack or Azure, add --cloud-provider.",
            None => "on OpenStack or Azure, name a Service and add --cloud-provider.",
        };
        list.push(Check::Cloud.not_made("The load balancer itself", why));
    }
    if !choice.is_live {
        let why = match options.live {
            Some(false) => "--live is off.",
            _ if options.target.is_none() => "add --live in the proxy's pod.",
            _ => "this host is not the node. Ask in the proxy's pod there.",
        };
        list.push(Check::Node.not_made("The node's rules, firewall and bridge", why));
    }
    let has_ipv6 = |facts: &ServiceFacts| {
        let spec = &facts.service.spec;
        spec.cluster_ips.iter().chain([&spec.cluster_ip]).any(|ip| ip.contains(':'))
    };
    if choice.nodes.iter().any(|node| node.profile.may_lack_ipv6())
        && found.services.iter().any(has_ipv6)
    {
        let why = "an overlay serves no IPv6. Get-HnsNetwork on the node shows the type.";
        list.push(Check::Node.not_made("The type of a Windows node's network", why));
    }
    let (what, why) = match (options.probe, &options.target) {
        (true, _) => ("Connections from other clients", "the probes left from this host only."),
        (false, Some(_)) => ("Real connections", "none was sent. Add --probe."),
        (false, None) => ("Real connections", "none was sent. Name a Service and add --probe."),
    };
    list.push(Check::Connections.not_made(what, why));
    list
}

/// Adds what else on this node breaks the Services' traffic, and returns what could not be read.
fn add_obstacles(services: &mut [ServiceReport], config: &Config) -> Vec<NotChecked> {
    let states = Vec::from_iter(services.iter().filter_map(|service| service.state.as_ref()));
    let node = check_node(config, &states);
    let mut findings: HashMap<_, _> = services
        .iter_mut()
        .filter_map(|service| Some((&service.state.as_ref()?.name, &mut service.findings)))
        .collect();
    for obstacle in &node.obstacles {
        if obstacle.services.is_empty() {
            findings.values_mut().for_each(|list| list.push(obstacle_finding(obstacle)));
        }
        for name in &obstacle.services {
            findings.entry(name).and_modify(|list| list.push(obstacle_finding(obstacle)));
        }
    }
    let unchecked = node.unchecked.iter().map(|it| (sentence(&it.what), format!("{}.", it.why)));
    unchecked.map(|(what, why)| Check::Node.not_made(what.trim_end_matches('.'), why)).collect()
}

fn compare_with_data_plane(services: &mut [ServiceReport]) {
    let served = services.iter_mut().filter_map(|service| Some((service.state.take()?, service)));
    let (states, services): (Vec<_>, Vec<_>) = served.unzip();
    let comparisons = check(&states);
    for ((service, mut state), comparison) in services.into_iter().zip(states).zip(comparisons) {
        service.findings.extend(data_plane_finding(&comparison));
        if let Comparison::Read { differences, ejected } = comparison {
            apply_ejections(service, &mut state, &ejected);
            service.differences = Some(differences);
        }
        service.state = Some(state);
    }
}

const COMPLETION_LIMIT: Duration = Duration::from_secs(5);
const MAX_NAMED_NODES: usize = 10;
