//! Each Service as a tree, then its findings.

mod port;

use std::net::{IpAddr, SocketAddr};

use super::{
    Page, Span,
    Style::{Alarm, Bold, Cyan, Dim, Green, Plain, Yellow},
    count, footnotes, severity,
};
use crate::{
    findings::Finding,
    report::{Endpoint, HealthCheck, Hop, Report, Service},
    terminal::Look,
};

pub fn tree(report: &Report, look: Look) -> String {
    let mut page = Page::new(look);
    for service in &report.services {
        page.gap();
        page.put("", "  ", heading(service, report));
        let branches = Grower { report, page: &page }.service(service);
        draw(&mut page, "", branches);
        service.findings.iter().for_each(|one| finding(&mut page, one));
        if service.findings.is_empty() {
            page.gap();
            page.put("", "", [Green.on("No findings.")]);
        }
    }
    footnotes(&mut page, report);
    page.finish()
}

struct Branch(Vec<Span>, Vec<Branch>);

fn leaf(spans: impl Into<Vec<Span>>) -> Branch {
    Branch(spans.into(), Vec::new())
}

fn draw(page: &mut Page, indent: &str, branches: Vec<Branch>) {
    let last = branches.len().saturating_sub(1);
    for (index, Branch(spans, next)) in branches.into_iter().enumerate() {
        let (fork, stem) = if index == last { ("└─ ", "   ") } else { ("├─ ", "│  ") };
        let hang = format!("{indent}{stem}{}", if next.is_empty() { "     " } else { "│    " });
        page.put(&format!("{indent}{fork}"), &hang, spans);
        draw(page, &format!("{indent}{stem}"), next);
    }
}

fn heading(service: &Service, report: &Report) -> [Span; 2] {
    let place = match &report.node {
        _ if service.ports.is_empty() => String::new(),
        None => ", on any Linux node".into(),
        Some(node) => {
            let system = if node.data_plane == "hns" { "Windows node" } else { "node" };
            let zone = node.zone.as_ref().map(|zone| format!(" in zone {zone}"));
            format!(", on {system} {}{}", node.name, zone.unwrap_or_default())
        }
    };
    [Bold.on(&service.service), Plain.on(format!("  {}{place}", service.r#type))]
}

fn finding(page: &mut Page, finding: &Finding) {
    page.gap();
    let scope = finding.scope().map(|scope| format!(" ({scope})")).unwrap_or_default();
    let title = Bold.on(format!(": {}", finding.code.title()));
    page.put("", "  ", [severity(finding.severity), title, Plain.on(scope)]);
    page.put("  ", "  ", [Plain.on(&finding.message)]);
    page.put("  ", "        ", [Green.on("Cure: "), Plain.on(&finding.cure)]);
    if let Some(command) = &finding.command {
        page.put("        $ ", "", [Cyan.on(command).whole()]);
    }
}

struct Grower<'a> {
    report: &'a Report,
    page: &'a Page,
}

impl Grower<'_> {
    fn service(&self, service: &Service) -> Vec<Branch> {
        let mut branches = Vec::new();
        branches
            .extend(service.cloud.as_ref().map(|hops| Branch(vec![Bold.on("cloud")], cloud(hops))));
        branches.extend(service.proxied.iter().map(|address| {
            let route = " (a proxy, to the node ports or the pods)";
            leaf([Plain.on("load balancer "), Cyan.on(address), Dim.on(route)])
        }));
        let is_dual = service.ports.iter().any(|port| port.family != service.ports[0].family);
        branches.extend(service.ports.iter().map(|port| self.port(port, is_dual)));
        branches.extend(service.health_check.as_ref().map(health_check));
        if !service.dns.is_empty() {
            let rows = service.dns.iter().map(|endpoint| (None, endpoint, None));
            branches.push(Branch(vec![Plain.on("DNS answers with")], self.rows(rows, 6)));
        }
        let is_hns = self.report.node.as_ref().is_some_and(|node| node.data_plane == "hns");
        let plane = if is_hns { "HNS" } else { "the kernel" };
        branches.extend(service.differences.as_deref().map(|differences| match differences {
            [] => leaf([Green.on(format!("{plane} holds exactly this"))]),
            _ => Branch(
                vec![Alarm.on(format!("{plane} differs"))],
                differences.iter().map(|sentence| leaf([Plain.on(sentence)])).collect(),
            ),
        }));
        branches
    }

    /// In columns, if the widest row fits beside the tree's lines.
    fn rows<'e>(
        &self,
        rows: impl Iterator<Item = (Option<Span>, &'e Endpoint, Option<Span>)>,
        indent: usize,
    ) -> Vec<Branch> {
        let cells = |(share, endpoint, note): (Option<Span>, &Endpoint, Option<Span>)| {
            let Endpoint { address, port, pod, node } = endpoint;
            let address = port.map_or(address.to_string(), |port| socket(Some(*address), port));
            let node = node.as_ref().map(|node| Dim.on(format!("on {node}")).whole());
            [share, Some(Plain.on(address)), pod.as_ref().map(|pod| Plain.on(pod)), node, note]
        };
        let rows: Vec<_> = rows.map(cells).collect();
        let widest = |column: usize| {
            rows.iter().filter_map(|row| row[column].as_ref()).map(Span::width).max()
        };
        let widths = [0, 1, 2, 3, 4].map(widest);
        let fits = self
            .page
            .fits(indent + widths.iter().flatten().map(|width| width + 2).sum::<usize>() - 2);
        let line = |row: [Option<Span>; 5]| {
            let cells = row.into_iter().zip(widths).filter_map(|(cell, width)| match fits {
                true => Some(cell.unwrap_or(Plain.on("")).pad(width? + 2)),
                false => cell.map(|cell| cell.clone().pad(cell.width() + 2)),
            });
            leaf(cells.collect::<Vec<_>>())
        };
        rows.into_iter().map(line).collect()
    }
}

fn cloud(hops: &[Hop]) -> Vec<Branch> {
    let branch = |hop: &Hop| {
        let mut spans = vec![Plain.on(format!("{} {}", hop.kind, hop.text))];
        spans.extend(hop.trouble.as_ref().map(|_| Alarm.on(" (see below)")));
        Branch(spans, cloud(&hop.next))
    };
    hops.iter().map(branch).collect()
}

fn health_check(HealthCheck { port, local_ready }: &HealthCheck) -> Branch {
    let verdict = match usize::from(*local_ready) {
        0 => Yellow.on(" fails: no ready endpoint on this node"),
        ready => Green.on(format!(" passes: {} on this node", count(ready, "ready endpoint"))),
    };
    leaf([Plain.on("health check "), Cyan.on(socket(None, *port)), verdict])
}

fn socket(address: Option<IpAddr>, port: u16) -> String {
    address.map_or(format!(":{port}"), |ip| SocketAddr::new(ip, port).to_string())
}
