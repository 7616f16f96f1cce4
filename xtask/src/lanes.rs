//! Runs some of the tests again: under older kernels, and against the oldest API server.

use std::path::PathBuf;

use anyhow::Result;

use crate::{
    earlier,
    host::{self, Host},
    kubernetes, skips,
    steps::Steps,
    test,
};

/// The lanes that a run's filters ask for. By default there are none.
#[derive(Debug, Default, PartialEq)]
pub struct Lanes<'a> {
    kernels: Vec<&'static str>,
    old_nft: bool,
    old_server: bool,
    /// If lanes are named, and so run alone: the other filters, which choose among their tests.
    within: Option<Vec<&'a str>>,
}

impl<'a> Lanes<'a> {
    pub fn choose(filters: &[&'a str]) -> Self {
        let names = |name: &str| filters.is_empty() || filters.contains(&name);
        let mut kernels = KERNELS.to_vec();
        kernels.retain(|version| names(ALL_KERNELS) || names(&kernel_name(version)));
        let is_lane = |filter: &&str| {
            [ALL_KERNELS, OLD_SERVER].contains(filter)
                || KERNELS.iter().any(|version| kernel_name(version) == *filter)
        };
        let (lanes, others): (Vec<_>, Vec<_>) = filters.iter().copied().partition(is_lane);
        let old_nft = names(ALL_KERNELS) || filters.iter().any(|filter| filter.contains("old_nft"));
        let within = (!lanes.is_empty()).then_some(others);
        Self { kernels, old_nft, old_server: names(OLD_SERVER), within }
    }

    /// Those of a whole run, without its other tests.
    pub fn all_alone() -> Self {
        Self { within: Some(Vec::new()), ..Self::choose(&[]) }
    }

    pub fn run_alone(&self) -> bool {
        self.within.is_some()
    }

    /// Returns the lanes that can run.
    pub fn install(mut self, host: &Host, steps: &mut Steps) -> Self {
        let mut packages = self.kernels.clone();
        packages.extend(self.old_nft.then_some("old-nft"));
        let rig = || {
            let mut rig = host.command(host.root.join(RIG));
            rig.env("ON_KERNEL_CACHE", rig_folder(host));
            rig
        };
        let has_kernels = packages.is_empty()
            || match host::output(rig().arg("check")) {
                Ok(_) => {
                    let install = || host::install(rig().arg("install").args(packages));
                    steps.check("Debian's kernels", install).is_some()
                }
                Err(why) => {
                    steps.skip(ALL_KERNELS, &why.context("this machine cannot run guests"));
                    false
                }
            };
        if !has_kernels {
            (self.kernels, self.old_nft) = (Vec::new(), false);
        }
        let install = || kubernetes::provide_oldest(host);
        self.old_server = self.old_server && steps.check("old API server", install).is_some();
        self
    }

    /// The variable that tells the tests where Debian 11's `nft` is.
    pub fn old_nft(&self, host: &Host) -> Option<(&'static str, PathBuf)> {
        self.old_nft.then(|| ("KUBELANE_OLD_NFT", rig_folder(host).join("old-nft/nft")))
    }

    /// `variables` are for every test.
    pub fn run(&self, host: &Host, steps: &mut Steps, full: bool, variables: &test::Variables) {
        let mut lanes = Vec::from_iter(self.kernels.iter().copied().map(Lane::Kernel));
        lanes.extend(self.old_server.then_some(Lane::OldServer));
        // Otherwise it has run among the other tests.
        let has_no_filter = self.within.as_ref().is_some_and(Vec::is_empty);
        lanes.extend((self.old_nft && has_no_filter).then_some(Lane::OldNft));

        // A guest keeps one core busy. On two cores the third guest would otherwise run alone.
        steps.side_by_side(host::cores() + 1, lanes, |steps, lane| {
            let within = self.within.as_deref().unwrap_or_default();
            steps.check(&lane.name(), || lane.run(host, full, within, variables));
        });
    }
}

#[derive(Clone, Copy)]
enum Lane {
    Kernel(&'static str),
    OldServer,
    OldNft,
}

impl Lane {
    fn name(self) -> String {
        match self {
            Self::Kernel(version) => kernel_name(version),
            Self::OldServer => OLD_SERVER.into(),
            Self::OldNft => "old nft".into(),
        }
    }

    fn run(
        self,
        host: &Host,
        full: bool,
        filters: &[&str],
        variables: &test::Variables,
    ) -> Result<()> {
        let is_sample = !full && filters.is_empty();
        let (programs, arguments): (&[&str], &[&str]) = match (self, is_sample) {
            (Self::Kernel(IPVS_SAMPLE_KERNEL), true) => (&["packets", "ipvs"], KERNEL_SAMPLE),
            (Self::Kernel(_), true) => (&["packets"], KERNEL_SAMPLE),
            (Self::Kernel(_), false) => (&["packets", "plane", "takeover", "ipvs", "demo"], &[]),
            (Self::OldServer, true) => (&["packets"], OLD_SERVER_SAMPLE),
            (Self::OldServer, false) => (&["packets", "cli", "explain", "cluster"], &[]),
            (Self::OldNft, _) => (&["old_nft"], &[]),
        };
        let mut cargo = test::cargo(host);
        cargo.args(programs.iter().flat_map(|program| ["--test", program]));
        cargo.envs(variables.iter().cloned());
        if let Self::Kernel(version) = self {
            // Its tests are named `plane` too, and have nothing to do with the kernel.
            cargo.args(["--exclude", "kubelane-hns"]);
            // Long sweeps stay sampled even in a full run: emulation is twenty times slower.
            cargo.env("ON_KERNEL_CACHE", rig_folder(host)).env_remove(test::FULL);
            test::set_runner(&mut cargo, &[host.root.join(RIG), version.into()])?;
        } else {
            test::grant_namespaces(host, &mut cargo)?;
        }
        if let Self::OldServer = self {
            cargo.env("KUBEBUILDER_ASSETS", kubernetes::oldest_folder(host));
            // The last release cannot list this server's Services.
            cargo.env_remove(earlier::VARIABLE);
        }
        cargo.args(["--", "--show-output"]).args(arguments).args(filters);
        skips::check(&test::follow(cargo, &format!("[{}] ", self.name()), None)?)
    }
}

fn kernel_name(version: &str) -> String {
    format!("linux-{version}")
}

fn rig_folder(host: &Host) -> PathBuf {
    host.cache.join("kernels")
}

const RIG: &str = "crates/testbed/kernels/on-kernel";
const KERNELS: [&str; 3] = ["5.10", "6.1", "6.12"];
const IPVS_SAMPLE_KERNEL: &str = "6.1";
const ALL_KERNELS: &str = "kernels";
const OLD_SERVER: &str = "kubernetes-1.29";
/// Between them, these have the kernel take, list and change every kind of set and rule, and
/// report and delete the flows of a dead backend. The last is the takeover from IPVS.
const KERNEL_SAMPLE: &[&str] = &[
    "ruleset::nft_lists_the_ruleset",
    "restart::with_nothing_changed",
    "restart::what_changed_meanwhile",
    "ejection::a_backend_returns_by_itself",
    "steering::a_restart_writes_nothing",
    "by_hand::ipvs_gives_up",
];
const OLD_SERVER_SAMPLE: &[&str] =
    &["affinity::a_client_keeps", "health::", "restart::a_kill", "restart::a_dry_run"];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lane_runs_with_no_filter_or_alone_by_its_name() {
        let lanes = |kernels: &[_], old_nft, old_server, within| Lanes {
            kernels: kernels.into(),
            old_nft,
            old_server,
            within,
        };
        for (filters, wanted) in [
            (&[][..], lanes(&KERNELS, true, true, None)),
            (&["udp"], lanes(&[], false, false, None)),
            (&["old_nft"], lanes(&[], true, false, None)),
            (&["kernels"], lanes(&KERNELS, true, false, Some(vec![]))),
            (&["udp", "linux-6.1"], lanes(&["6.1"], false, false, Some(vec!["udp"]))),
            (&["kubernetes-1.29"], lanes(&[], false, true, Some(vec![]))),
        ] {
            assert_eq!(Lanes::choose(filters), wanted, "{filters:?}");
        }
    }
}
