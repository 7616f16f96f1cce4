//! Finds firewalls that would drop Service traffic. An accept in our table cannot undo their drop.

use std::error::Error as _;

use kubelane_model::Family;

use super::rule::{KUBE_FORWARD, KUBE_NODEPORTS, Verdict};
use crate::survey::chains::{BaseChain, Hook, Scope, read_legacy, read_nftables};

/// It prints as one line.
#[derive(Debug, thiserror::Error)]
#[error("{problem}{}", command.as_ref().map(|it| format!(": `{it}`")).unwrap_or_default())]
pub struct FirewallWarning {
    problem: String,
    /// The fix. None if the chains could not be read.
    pub command: Option<String>,
}

/// One for each chain that drops Service traffic by default.
///
/// `static_chains` says whether [`super::StaticChains`] are created. Only the chains at the
/// hooks are read, so an accept in a chain that they jump to is not seen.
pub fn firewall_warnings(families: &[Family], static_chains: bool) -> Vec<FirewallWarning> {
    let in_nftables = |family| read_nftables(family, Scope::Defaults);
    let own =
        families.iter().flat_map(|&it| [in_nftables(Some(it)), read_legacy(it, Scope::Defaults)]);
    let mut warnings = Vec::new();
    for chains in own.chain([in_nftables(None)]) {
        match chains {
            Ok(all) => warnings.extend(all.iter().filter_map(|it| warning_for(it, static_chains))),
            Err(error) => {
                let cause = error.source().map(|cause| format!(": {cause}")).unwrap_or_default();
                let problem = format!("a firewall may drop Service traffic; {error}{cause}");
                warnings.push(FirewallWarning { problem, command: None });
            }
        }
    }
    warnings
}

fn warning_for(chain: &BaseChain, static_chains: bool) -> Option<FirewallWarning> {
    let BaseChain { name, rules, .. } = chain;
    let last = rules.iter().position(|rule| {
        !rule.conditional && matches!(rule.verdict, Verdict::Accept | Verdict::Refuse)
    });
    let drops = last.map_or(chain.policy_drops, |at| rules[at].verdict == Verdict::Refuse);
    let reachable = &rules[..last.unwrap_or(rules.len())];
    // The static chains are in this table of iptables.
    let program = name.program.as_ref().filter(|_| name.table == "filter");
    if !drops || (program.is_some() && static_chains) {
        return None;
    }
    let jumps_to = |target| program.is_some() && reachable.iter().any(|rule| rule.jumps_to(target));
    if chain.hook == Hook::Input as u32 {
        let program = program.filter(|_| jumps_to(KUBE_NODEPORTS))?;
        let problem = format!(
            "{name} drops by default, which will close health check node ports once a reboot has \
             removed KUBE-NODEPORTS. Use iptables mode, or let that firewall accept the node port range"
        );
        let command = format!("{program} -I INPUT -p tcp --dport 30000:32767 -j ACCEPT");
        return Some(FirewallWarning { problem, command: Some(command) });
    }
    if reachable.iter().any(|rule| rule.matches_dnat && rule.verdict == Verdict::Accept) {
        return None;
    }
    let when = match jumps_to(KUBE_FORWARD) {
        true => "will cut forwarded Service traffic once a reboot has removed KUBE-FORWARD,",
        false => "cuts forwarded Service traffic",
    };
    let problem = format!(
        "{name} drops by default, which {when} unless one of its rules accepts it. Add to that firewall"
    );
    Some(FirewallWarning { problem, command: Some(name.accept_command(None)) })
}
