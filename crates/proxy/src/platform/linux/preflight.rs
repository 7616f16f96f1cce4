//! The pre-flight check's look at a Linux node: its kernel, its modules and its firewall.

use kubelane_daemon::logs::chain;
use kubelane_model::{Family, plan::DryRun};
use kubelane_nftables::{Error, Proxier, Settings, takeover};
use rustix::fs::{Access, access};

use super::{host::Host, settings::settings};
use crate::{
    config::Config,
    network::NodeNetwork,
    preflight::{Check, Status::*, Topic},
};

/// Takes the warnings that it has judged out of `plan`.
pub fn checks(config: &Config, plan: &mut DryRun) -> Vec<Check> {
    let mut checks = vec![kernel(&rustix::system::uname().release().to_string_lossy())];
    // The kubelet gives the proxy's own pod a score that needs no lowering.
    let mut judged = Vec::from_iter(Host::real().oom_score_warning(config.oom_score_adj));
    match Proxier::open() {
        Ok(proxier) => {
            for &family in proxier.families() {
                let network = NodeNetwork::new(config, None);
                let all = settings(config, family, &network, &[], config.drop_invalid);
                checks.extend(modules(all, |settings| proxier.rehearse(settings)));
            }
            for warning in takeover::firewall_warnings(proxier.families(), config.static_chains) {
                judged.push(warning.to_string());
                let check = Topic::Firewall.is(Warning, &warning);
                checks.push(Check { command: warning.command, ..check });
            }
        }
        Err(error) => checks.push(Topic::Modules.is(Failed, chain(&error))),
    }
    plan.warnings.retain(|warning| !judged.contains(&warning.message));

    // kube-proxy has set them until the next boot, so the dry run finds nothing to write.
    if !config.assumes_init && access("/proc/sys/net/ipv4/ip_forward", Access::WRITE_OK).is_err() {
        checks.push(Topic::Differences.is(Warning, NO_SYSCTLS));
    }
    checks
}

fn kernel(release: &str) -> Check {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(str::parse::<u32>);
    let (status, verdict) = match (numbers.next(), numbers.next()) {
        (Some(Ok(major)), Some(Ok(minor))) if (major, minor) >= (5, 10) => (Passed, "is"),
        (Some(Ok(_)), Some(Ok(_))) => (Failed, "is not"),
        _ => (Warning, "may not be"),
    };
    Topic::Kernel
        .is(status, format!("Linux {release} {verdict} 5.10 or later, which Kubelane needs"))
}

/// A list of modules tells little, since a kernel may have them built in or load them on demand. So
/// the kernel is shown the rules: first those that every node needs, then each optional part.
fn modules(all: Settings, rehearse: impl Fn(&Settings) -> Result<bool, Error>) -> Vec<Check> {
    let (family, wants_failover) = (all.family, all.failover);
    let plain = Settings { failover: false, port_ranges: true, ..all };
    let say = |status, message: String| Topic::Modules.is(status, message);
    match rehearse(&plain) {
        Ok(true) => {}
        Ok(false) => {
            return vec![say(Note, format!("not tried for {family}: Kubelane's table is there"))];
        }
        Err(error) if family == Family::V4 => return vec![say(Failed, chain(&error))],
        Err(error) => {
            let effect = "the proxy would not start if any Service has an IPv6 address";
            return vec![say(Warning, format!("{effect}: {}", chain(&error)))];
        }
    }
    let affinity = (Settings { affinity: true, ..plain.clone() }, NO_AFFINITY);
    let failover = wants_failover.then_some((Settings { failover: true, ..plain }, NO_FAILOVER));
    let refused = [affinity].into_iter().chain(failover).filter_map(|(settings, effect)| {
        let error = rehearse(&settings).err()?;
        let cause = std::error::Error::source(&error).map_or(error.to_string(), chain);
        Some(say(Warning, format!("in {family}, {effect}: {cause}")))
    });
    let mut checks = Vec::from_iter(refused);
    if checks.is_empty() {
        checks.push(say(Passed, format!("the kernel accepts Kubelane's {family} rules")));
    }
    checks
}

const NO_AFFINITY: &str =
    "the kernel refuses the rules for ClientIP affinity, which need CONFIG_NF_CONNTRACK_MARK";
const NO_FAILOVER: &str =
    "the proxy would serve without failover, which needs nft_log, nft_limit and nfnetlink_log";
const NO_SYSCTLS: &str = "\
    the proxy could not set sysctls, so from its next boot the node would have the kernel's own \
    conntrack size and timeouts, no node ports on 127.0.0.1, and in ipvs mode no ip_forward. Set \
    proxy.setSysctls=true in the chart, or set them on the node";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_is_judged_by_its_numbers() {
        for (release, status) in [
            ("5.10.0-33-amd64", Passed),
            ("6.1+", Passed),
            ("10.0.1", Passed),
            ("5.9.16", Failed),
            ("4.18.0-553.el8_10.x86_64", Failed),
            ("custom", Warning),
        ] {
            assert_eq!(kernel(release).status, status, "{release}");
        }
    }

    #[test]
    fn a_missing_module_fails_only_if_every_node_needs_it() {
        type Lacks = fn(&Settings) -> bool;
        let cases: [(_, _, Lacks, _, _); 6] = [
            (Family::V4, true, |_| false, Passed, "accepts"),
            (Family::V4, true, |_| true, Failed, "refused"),
            (Family::V6, true, |_| true, Warning, "IPv6 address"),
            (Family::V4, true, |it| it.affinity, Warning, "affinity"),
            (Family::V4, true, |it| it.failover, Warning, "nft_log"),
            (Family::V4, false, |it| it.failover, Passed, "accepts"),
        ];
        for (family, failover, lacks, status, words) in cases {
            let refusal = || Error::Unsupported { family, source: rustix::io::Errno::NOENT.into() };
            let rehearse = |it: &Settings| if lacks(it) { Err(refusal()) } else { Ok(true) };
            let checks = modules(Settings { failover, ..Settings::new(family) }, rehearse);
            let is_right = |it: &Check| it.status == status && it.message.contains(words);
            assert!(matches!(&checks[..], [only] if is_right(only)), "{checks:?}");
        }
    }
}
