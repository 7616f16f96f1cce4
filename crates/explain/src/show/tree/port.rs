//! One port's branch: its frontends, where each sends whom, and its backends.

use kubelane_model::{Kind, Omission, Origin, Policy, Reason};

use super::{Branch, Grower, leaf, socket};
use crate::{
    report::{Absence, Fate, Frontend, LeftOut, Path, Port, Verdict, Why},
    show::{
        Span,
        Style::{Bold, Cyan, Dim, Green, Plain, Red, Yellow},
        count, some_of,
    },
};

impl Grower<'_> {
    pub fn port(&self, port: &Port, is_dual: bool) -> Branch {
        let notes = [
            (!port.name.is_empty()).then(|| format!(" \"{}\"", port.name)),
            is_dual.then(|| format!(", {}", port.family)),
            port.affinity_seconds.map(|seconds| format!(", ClientIP affinity for {seconds} s")),
        ];
        let notes: String = notes.into_iter().flatten().collect();
        let title = vec![Bold.on(format!("port {}/{}", port.port, port.protocol)), Plain.on(notes)];

        let alike = port.frontends.chunk_by(|a, b| a.paths == b.paths);
        let mut branches: Vec<_> =
            alike.map(|group| Branch(frontends(group), self.paths(&group[0], port))).collect();
        branches.extend(port.lost.iter().map(|lost| {
            let text = format!(" goes to {} instead", lost.winner);
            leaf([Cyan.on(socket(lost.address, lost.port)), Red.on(text)])
        }));
        branches.extend(
            [Policy::Cluster, Policy::Local].into_iter().filter_map(|set| self.backends(port, set)),
        );
        branches.extend(self.left_out(port));
        Branch(title, branches)
    }

    fn paths(&self, frontend: &Frontend, port: &Port) -> Vec<Branch> {
        let label = |paths: &[Path]| {
            let names = paths.iter().map(|path| match (path.from, self.report.source) {
                (Origin::Pod, Some(ip)) => format!("pod {ip}"),
                (Origin::Node, Some(ip)) => format!("the node, {ip}"),
                (Origin::Outside, Some(ip)) => format!("outside, {ip}"),
                (Origin::Pod, None) => "pods".into(),
                (Origin::Node, None) => "the node".into(),
                (Origin::Outside, None) => "outside".into(),
            });
            let names: Vec<_> = names.collect();
            Plain.on(if names.len() == 3 {
                "from anywhere".into()
            } else {
                format!("from {}", names.join(", "))
            })
        };
        let all = port.frontends.iter().flat_map(|one| one.paths.chunk_by(read_alike));
        let width = all.map(|paths| label(paths).width()).max().unwrap_or_default();
        let groups = frontend.paths.chunk_by(read_alike);
        let branch = |paths| {
            leaf([vec![label(paths).pad(width), Dim.on(" → ")], fate(&paths[0].fate)].concat())
        };
        groups.map(branch).collect()
    }

    fn backends(&self, port: &Port, set: Policy) -> Option<Branch> {
        let fate = port.fates().find(|fate| fate.policy == set && !fate.backends.is_empty())?;
        let why = match fate.reason {
            Why::Routed(Reason::NodeHint) => ", hinted for this node",
            Why::Routed(Reason::ZoneHint) => ", hinted for this zone",
            Why::Routed(Reason::Terminating) => ", terminating, as none is ready",
            _ => "",
        };
        let exception = |index: usize| {
            let mut fates = port.fates().filter(|fate| fate.policy == set);
            let odd = fates.find(|fate| {
                let backend = fate.backends.get(index);
                backend.is_some_and(|one| one.keeps_client_address != fate.keeps_client_address)
            })?;
            Some(Dim.on(if odd.keeps_client_address {
                "itself: masqueraded"
            } else {
                "never masqueraded"
            }))
        };
        let rows = fate.backends.iter().enumerate();
        let rows =
            rows.map(|(index, one)| (Some(percent(one.share)), &one.endpoint, exception(index)));
        Some(Branch(vec![Plain.on(format!("{}s{why}", noun(set)))], self.rows(rows, 9)))
    }

    /// Backends that only the Local set lacks are listed already, so they are just counted.
    fn left_out(&self, port: &Port) -> Option<Branch> {
        let has_list =
            port.fates().any(|fate| fate.policy == Policy::Cluster && !fate.backends.is_empty());
        let is_listed = |one: &&LeftOut| has_list && one.policy == Policy::Local;
        let (listed, others): (Vec<_>, Vec<_>) = port.left_out.iter().partition(is_listed);
        let rows = others
            .iter()
            .map(|one| (None, &one.endpoint, Some(Yellow.on(absence(one.reason)).whole())));
        let mut rows = self.rows(rows, 9);
        if !listed.is_empty() {
            let text = format!(
                "{} on other nodes, where the Local policy applies",
                count(listed.len(), "backend")
            );
            rows.push(leaf([Plain.on(text)]));
        }
        (!rows.is_empty()).then(|| Branch(vec![Plain.on("left out")], rows))
    }
}

fn frontends(group: &[Frontend]) -> Vec<Span> {
    let mut spans = Vec::new();
    for frontend in group {
        let kind = match frontend.kind {
            Kind::ClusterIp => "cluster IP ",
            Kind::LoadBalancerIp => "load balancer ",
            Kind::ExternalIp => "external IP ",
            Kind::NodePort => "node port ",
        };
        spans.extend((!spans.is_empty()).then(|| Plain.on(", ")));
        spans.extend([Plain.on(kind), Cyan.on(socket(frontend.address, frontend.port))]);
        let ranges = frontend.source_ranges.as_ref();
        spans.extend(ranges.map(|ranges| Yellow.on(format!(" (only from {})", some_of(ranges)))));
    }
    spans
}

fn read_alike(Path { fate: a, .. }: &Path, Path { fate: b, .. }: &Path) -> bool {
    a == b || (a.verdict != Verdict::Forward && (a.verdict, a.reason) == (b.verdict, b.reason))
}

fn fate(fate: &Fate) -> Vec<Span> {
    let why = match fate.reason {
        Why::SourceRanges => "outside the source ranges",
        Why::NoFamily => "this node has no IPv6",
        Why::NodePortAddresses => "no node ports at this address",
        Why::Routed(Reason::NoLocalEndpoints) => "no endpoint on this node",
        Why::Routed(_) => "no endpoint to use",
    };
    let address = if fate.keeps_client_address { ", client address kept" } else { ", masqueraded" };
    match fate.verdict {
        Verdict::Forward => {
            vec![Green.on(count(fate.backends.len(), noun(fate.policy))), Plain.on(address)]
        }
        Verdict::Reject => vec![Red.on(format!("refused: {why}"))],
        Verdict::Drop => vec![Red.on(format!("dropped: {why}"))],
    }
}

fn absence(reason: Absence) -> &'static str {
    match reason {
        Absence::NoSuchPort => "its slice lacks this port",
        Absence::Omitted(omission) => match omission {
            Omission::NotReady => "not ready",
            Omission::Stopped => "terminating, not serving",
            Omission::Terminating => "terminating; others are ready",
            Omission::OtherNode => "not on this node",
            Omission::NodeHint => "hinted for another node",
            Omission::ZoneHint => "hinted for another zone",
            Omission::OtherTargetPort => "HNS takes one target port",
            Omission::OverLimit => "over the limit",
        },
    }
}

fn noun(set: Policy) -> &'static str {
    if set == Policy::Local { "local backend" } else { "backend" }
}

fn percent(share: f64) -> Span {
    let decimals = if share >= 0.05 { 0 } else { (-share.log10()).ceil() as usize - 1 };
    Dim.on(format!("{:.decimals$}%", share * 100.0))
}
