//! The pre-flight check: a dry run and a look at the node, boiled down to whether it can be moved.

use std::{collections::BTreeSet, time::Duration};

use kubelane_daemon::logs::chain;
use kubelane_model::{
    at_most,
    diff::kind,
    plan::{Change, DryRun, KUBE_PROXYS_RULES, Remark},
};
use serde::Serialize;

use self::{Status::*, Topic::*};
use crate::{
    check::{NodeCheck, Obstacle, ObstacleKind, Unchecked, check_node},
    config::Config,
    dry_run::dry_run_with,
    platform::{Native, Platform},
    run::block_on,
    running::{self, reachable},
};

/// The checks by topic, and in each the worst first. It blocks, and writes nothing.
pub fn preflight(config: &Config) -> Vec<Check> {
    let mut node = None;
    let mut plan = dry_run_with(config, |services| node = Some(check_node(config, services)));
    let mut checks = Native::preflight(config, plan.as_mut().unwrap_or(&mut DryRun::default()));
    match node {
        Some(node) => add_obstacles(node, &mut checks),
        None => checks.push(Node.is(Unknown, "not checked, since the Services could not be read")),
    }
    checks.extend(settings(config));
    match plan {
        Ok(plan) => checks.extend(judge(config, &plan, kube_proxys_mode(config).as_deref())),
        Err(error) => checks.push(Changes.is(Failed, chain(&error))),
    }
    checks.sort_by(|a, b| a.topic.cmp(&b.topic).then(b.status.cmp(&a.status)));
    checks
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Check {
    pub topic: Topic,
    pub status: Status,
    pub message: String,
    /// The fix that the message gives, if another check may find the same.
    #[serde(skip)]
    pub command: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Topic {
    Kernel,
    Modules,
    Firewall,
    /// What else on the node breaks Service traffic.
    Node,
    Settings,
    /// What a start would change, warn of or refuse.
    Changes,
    /// What the node would do otherwise than under kube-proxy.
    Differences,
}

impl Topic {
    pub(crate) fn is(self, status: Status, message: impl ToString) -> Check {
        Check { topic: self, status, message: message.to_string(), command: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Status {
    /// It calls for no action.
    Note,
    Passed,
    /// It could not be checked, but would be the same under either proxy.
    Unknown,
    /// Some traffic may suffer, or something that the move depends on could not be checked.
    Warning,
    /// The proxy would not start, or its start would cut traffic.
    Failed,
}

/// Each harms traffic already, whichever proxy runs, so none is a failure of the move.
fn add_obstacles(NodeCheck { obstacles, unchecked }: NodeCheck, checks: &mut Vec<Check>) {
    for Obstacle { kind, message, fix, command, services } in obstacles {
        // The dry run finds some of the same chains, and gives the same fix.
        if command.is_some() && checks.iter().any(|known| known.command == command) {
            continue;
        }
        let mut text = message;
        if !services.is_empty() {
            let names = Vec::from_iter(services.iter().map(ToString::to_string));
            text += &format!(" It affects {}.", at_most(MAX_NAMED, &names));
        }
        text += &format!(" {fix}");
        text.extend(command.map(|command| format!(" On the node: `{command}`")));
        checks.push(if kind == ObstacleKind::Firewall { Firewall } else { Node }.is(Warning, text));
    }
    for Unchecked { topic, what, why } in unchecked {
        checks.push(topic.is(Unknown, format!("not checked: {what}: {why}")));
    }
    for (topic, message) in [
        (Firewall, "found no chain in the way of the Services' traffic"),
        (Node, "found nothing else that breaks Service traffic"),
    ] {
        if !checks.iter().any(|it| it.topic == topic && it.status > Passed) {
            checks.push(topic.is(Passed, message));
        }
    }
}

fn settings(config: &Config) -> Vec<Check> {
    // Nothing is lost by the change of mode.
    let mode_note = config.mode_note();
    let unhonoured = config.warnings.iter().filter(|it| Some(*it) != mode_note.as_ref());
    let mut checks = Vec::from_iter(unhonoured.map(|warning| Settings.is(Warning, warning)));
    if checks.is_empty() {
        checks.push(Settings.is(Passed, "they load, and all of them are honoured"));
    }
    let health = config.healthz_address;
    let probe = format!("healthzBindAddress is {health}");
    if health.ip().is_loopback() {
        let fix = "where the kubelet cannot probe the chart's pod; change it to 0.0.0.0";
        checks.push(Settings.is(Warning, format!("{probe}, {fix}")));
    } else if health.port() != USUAL_HEALTH_PORT {
        let fix = format!("so see that the chart has proxy.healthPort={}", health.port());
        checks.push(Settings.is(Warning, format!("{probe}, {fix}")));
    }
    checks
}

/// `mode` is the running kube-proxy's, if it says.
fn judge(config: &Config, plan: &DryRun, mode: Option<&str>) -> Vec<Check> {
    let remark = |Remark { service, message }: &Remark| match service {
        Some(service) => format!("{service}: {message}"),
        None => message.clone(),
    };
    let mut checks = Vec::from_iter(plan.refusals.iter().map(|it| Changes.is(Failed, remark(it))));
    let warnings = plan.warnings.iter().filter(|it| !config.warnings.contains(&it.message));
    checks.extend(warnings.map(|warning| Changes.is(Warning, remark(warning))));

    let (harmful, harmless): (Vec<_>, Vec<_>) =
        plan.changes.iter().partition(|change| change.harm.is_some());
    if harmful.is_empty() && plan.refusals.is_empty() {
        checks.push(Changes.is(Passed, "a start would cut no traffic"));
    }
    checks.extend(harmful.iter().map(|change| Changes.is(Failed, change)));
    let services = services_of(harmless.iter().copied());
    if !services.is_empty() {
        let names = at_most(MAX_NAMED, &services);
        checks.push(Changes.is(Note, format!("write the rules of these Services: {names}")));
    }
    let of_node = harmless.iter().filter(|change| change.service.is_none());
    checks.extend(of_node.map(|change| Changes.is(Note, change)));

    checks.extend(differences(config, plan, mode));
    checks
}

fn differences(config: &Config, plan: &DryRun, mode: Option<&str>) -> Vec<Check> {
    // Kubelane answers for its mode on the same port, so only rules show that kube-proxy is here.
    if !plan.changes.iter().any(|change| change.kind == KUBE_PROXYS_RULES) {
        return vec![
            Differences.is(Note, "found no rules of kube-proxy's, so nothing is compared"),
        ];
    }
    let ours = format!("{:?}", config.mode).to_lowercase();
    let (status, message) = match mode {
        Some(theirs) if theirs == ours => {
            (Passed, format!("kube-proxy is in {theirs} mode, whose behaviour Kubelane would keep"))
        }
        Some(theirs) => {
            let both = format!("kube-proxy is in {theirs} mode, but these settings say {ours}");
            (Warning, format!("{both}; see docs/configuration.md#modes"))
        }
        None => {
            let address = reachable(config.metrics_address);
            let silent = format!("kube-proxy does not answer at {address}");
            (Warning, format!("{silent}, so see for yourself that it is in {ours} mode"))
        }
    };
    let mut checks = vec![Differences.is(status, message)];

    // A scheduler that is the node's default comes from `ipvs.scheduler`, which kube-proxy heeds.
    let is_steered = |change: &&Change| match change.kind {
        kind::SCHEDULER => change.added != [config.scheduler.to_string()],
        other => [kind::SHARES, kind::PORT_RANGES].contains(&other),
    };
    let steered = services_of(plan.changes.iter().filter(is_steered));
    if !steered.is_empty() {
        let effect = "annotations that kube-proxy ignores would begin to steer the traffic of";
        checks.push(Differences.is(Warning, format!("{effect} {}", at_most(MAX_NAMED, &steered))));
    }
    if config.failover {
        let effect = "new TCP connections would avoid backends that do not answer";
        checks.push(Differences.is(Note, format!("{effect}; see docs/failover.md")));
    }
    checks.push(Differences.is(Note, "docs/differences.md lists what differs on every node"));
    checks
}

fn services_of<'a>(changes: impl Iterator<Item = &'a Change>) -> Vec<String> {
    let services = BTreeSet::from_iter(changes.flat_map(|change| &change.service));
    services.into_iter().map(ToString::to_string).collect()
}

fn kube_proxys_mode(config: &Config) -> Option<String> {
    let ask =
        running::fetch(reachable(config.metrics_address), "/proxyMode", TIMEOUT, MAX_MODE_BYTES);
    let (status, text) = block_on(async { Ok(ask.await.ok()) }).ok()??;
    status.is_success().then(|| text.trim().into())
}

const USUAL_HEALTH_PORT: u16 = 10256;
const MAX_NAMED: usize = 4;
const MAX_MODE_BYTES: usize = 64;
const TIMEOUT: Duration = Duration::from_secs(10);

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use kubelane_model::{Action, Name, Scheduler};

    use super::*;
    use crate::testing::config;

    /// What is worse than a pass, where kube-proxy has rules and a start would also make `change`.
    fn troubles(flags: &str, mode: Option<&str>, change: Option<Change>) -> Vec<(Status, String)> {
        let (config, mut plan) = (config(flags), DryRun::default());
        plan.warn(config.warnings.clone());
        plan.changes.push(Change::new(Action::Delete, KUBE_PROXYS_RULES, "iptables-nft"));
        plan.changes.extend(change.map(|it| it.of(Some(&Name::new("shop", "web")))));
        let checks = [settings(&config), judge(&config, &plan, mode)].concat();
        checks
            .into_iter()
            .filter(|it| it.status > Passed)
            .map(|it| (it.status, it.message))
            .collect()
    }

    #[test]
    fn only_what_needs_a_decision_is_worse_than_a_pass() {
        let change = |kind| Change::new(Action::Update, kind, "10.96.0.5:80/TCP");
        let round_robin = || change(kind::SCHEDULER).adding([Scheduler::RoundRobin]);
        let usual = Some("iptables");
        assert_eq!(troubles("", usual, Some(change(kind::BACKENDS))), []);
        for (flags, mode, change, status, words) in [
            ("", usual, Some(change(kind::BACKENDS).cutting(true)), Failed, "shop/web: update"),
            ("", usual, Some(change(kind::SHARES)), Warning, "steer the traffic of shop/web"),
            ("", usual, Some(round_robin()), Warning, "steer the traffic of shop/web"),
            ("", None, None, Warning, "does not answer at 127.0.0.1:10249"),
            ("--proxy-mode=nftables", usual, None, Warning, "these settings say nftables"),
            ("--healthz-bind-address=0.0.0.0:80", usual, None, Warning, "healthPort=80"),
            ("--profiling", usual, None, Warning, "no /debug/pprof"),
            ("--healthz-bind-address=127.0.0.1", usual, None, Warning, "cannot probe"),
        ] {
            let found = troubles(flags, mode, change);
            assert!(
                matches!(&found[..], [it] if it.0 == status && it.1.contains(words)),
                "{found:?}"
            );
        }
        let found =
            troubles("--proxy-mode=ipvs --ipvs-scheduler=rr", Some("ipvs"), Some(round_robin()));
        assert!(!found.iter().any(|it| it.1.contains("steer")), "{found:?}");
    }

    #[test]
    fn what_could_not_be_checked_is_named_and_does_not_pass() {
        let unchecked =
            vec![Unchecked { topic: Firewall, what: "firewalls".into(), why: "no right".into() }];
        let mut checks = Vec::new();
        add_obstacles(NodeCheck { unchecked, ..NodeCheck::default() }, &mut checks);
        checks.retain(|check| check.topic == Firewall);
        assert_eq!(checks, [Firewall.is(Unknown, "not checked: firewalls: no right")]);
    }

    #[test]
    fn a_chain_whose_fix_is_given_already_is_not_named_again() {
        let obstacle = |command: &str| Obstacle {
            kind: ObstacleKind::Firewall,
            message: "It drops.".into(),
            fix: "Accept.".into(),
            command: Some(command.into()),
            services: BTreeSet::new(),
        };
        let mut checks =
            vec![Check { command: Some("one".into()), ..Firewall.is(Warning, "said") }];
        let obstacles = vec![obstacle("one"), obstacle("another")];
        add_obstacles(NodeCheck { obstacles, ..NodeCheck::default() }, &mut checks);
        checks.retain(|check| check.topic == Firewall);
        assert_eq!(checks[1..], [Firewall.is(Warning, "It drops. Accept. On the node: `another`")]);
    }

    #[test]
    fn a_refusal_fails_and_promises_nothing() {
        let plan = DryRun { refusals: vec![Remark::new(None, "no")], ..DryRun::default() };
        let checks = judge(&config(""), &plan, None);
        assert_eq!(checks[0], Changes.is(Failed, "no"));
        assert!(checks.iter().all(|check| check.status != Passed), "{checks:?}");
    }
}
