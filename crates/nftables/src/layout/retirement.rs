//! Makes the table step aside when kube-proxy serves the node again.
//!
//! Nobody is left to delete the table then, and it would go on serving deleted Services and old
//! source ranges. But it must serve for ever if the proxy has only stopped. So the rules tell the
//! two cases apart by themselves, with three sets that are flags: each is empty or has one element.
//!
//! - `running` is renewed by the proxy's [heartbeat](crate::Heartbeat). While it is set, nothing
//!   below happens.
//! - Otherwise each new flow to a cluster IP is a trial. It gets a mark bit at -101, and loses it at
//!   -99. If the bit is still there after NAT, the flow never reached -99, so another program
//!   translated it at -100. That sets `retired`, and every rule that would translate, masquerade
//!   or refuse then does nothing, until a proxy clears the flag.
//! - `ahead` lets the [early](super::early) chains run. They hide node ports from kube-proxy, and a
//!   node may see no flow to a cluster IP for hours. So this flag lapses unless the heartbeat, or a
//!   trial that found no other proxy, renews it.
//!
//! The bit means "not yet seen by us" rather than "ours", so that whatever goes wrong with a trial
//! leaves the table serving.
//!
//! A standing rule of some other program would look like kube-proxy. So the addresses that such
//! rules name are [noted](crate::diverted) in the set `diverted`, and retire nothing.
//!
//! IPVS comes after our DNAT, and so has [a trial of its own](super::ipvs).

use super::Layout;
use crate::wire::{
    rule::{Load, Rule},
    set::Set,
};

impl Layout<'_> {
    /// For -101.
    pub(super) fn start_trial(&self) -> Rule {
        let stopped = self.rule().flag(Set::Running, false).in_force();
        stopped.load(Load::Destination).found_in(Set::ClusterIps, true).mark(self.trial_bit(), true)
    }

    /// For -99.
    pub(super) fn end_trial(&self) -> Rule {
        let ended = self.on_trial(Load::Destination).mark(self.trial_bit(), false);
        ended.raise(Set::Ahead, AHEAD_SECONDS)
    }

    /// For after NAT.
    pub(super) fn judge_trial(&mut self) -> Rule {
        let translated = self.rule().had_dnat();
        // A node-local DNS cache or a transparent proxy diverts a cluster IP to the node itself.
        let elsewhere = translated.address_type_is_local(Load::DestinationType, false);
        // A hostPort takes a cluster IP that we keep local after IPVS.
        let unexplained = [Set::IpvsAddresses, Set::Diverted]
            .into_iter()
            .fold(elsewhere, |rule, set| rule.load(Load::OriginalDestination).found_in(set, false));
        let retire = unexplained.flag(Set::Running, false).raise(Set::Retired, FOR_EVER);
        self.add("retire", vec![self.rule().mark(self.trial_bit(), false), retire]);
        self.on_trial(Load::OriginalDestination).jump("retire")
    }

    pub(super) fn heartbeat(&mut self) {
        let beat = self.marked(BEAT_MARK).raise(Set::Running, RUNNING_SECONDS);
        let mut rules = vec![
            beat.raise(Set::Ahead, AHEAD_SECONDS).drop_packet(),
            self.marked(STOP_MARK).lower(Set::Running).drop_packet(),
        ];
        rules.extend(self.watch_probes());
        self.add("heartbeat", rules);
    }

    pub(super) fn marked(&self, mark: u32) -> Rule {
        self.rule().load(Load::Mark).equals(&mark.to_ne_bytes(), true)
    }

    pub(super) fn on_trial(&self, address: Load) -> Rule {
        let marked = self.rule().load(Load::Mark).has_any(self.trial_bit(), true);
        marked.load(address).found_in(Set::ClusterIps, true)
    }

    /// Kubernetes has two bits of the mark set aside: one to masquerade, and one that it no longer
    /// uses. No filter chain sees ours, since it is gone again right after NAT.
    pub(super) fn trial_bit(&self) -> u32 {
        if self.settings.masquerade_mark == 0x8000 { 0x4000 } else { 0x8000 }
    }
}

impl Rule {
    /// Goes on unless the table has retired.
    pub(super) fn in_force(self) -> Self {
        self.flag(Set::Retired, false)
    }

    pub(super) fn flag(self, flag: Set, expected: bool) -> Self {
        self.flag_key().found_in(flag, expected)
    }

    pub(super) fn raise(self, flag: Set, seconds: u32) -> Self {
        self.flag_key().update_set(flag, seconds)
    }

    fn lower(self, flag: Set) -> Self {
        self.flag_key().delete_from_set(flag)
    }

    /// `nft` cannot list a lookup of a constant.
    fn flag_key(self) -> Self {
        self.load(Load::Destination).zeroed()
    }
}

/// Neither has a bit that Kubernetes or a known plugin routes by.
pub const BEAT_MARK: u32 = 0x6b6c_0011;
pub const STOP_MARK: u32 = 0x6b6c_0010;
/// How long after a kill the table still counts the proxy as running.
pub const RUNNING_SECONDS: u32 = 10;
/// Longer than a restart with an image pull.
pub const AHEAD_SECONDS: u32 = 120;
pub const FOR_EVER: u32 = 0;
