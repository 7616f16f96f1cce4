//! Makes the table step aside when kube-proxy serves the node again.
//!
//! Nobody is left to delete the table then, and it would go on serving deleted Services and old
//! source ranges. But it must serve for ever if the proxy has only stopped. So the rules tell the
//! two cases apart by themselves, with three sets that are flags: each is empty or has one element.
//!
//! - `running` is renewed by the proxy's [heartbeat](crate::Heartbeat). While it is set, nothing
//!   below happens.
//! - Otherwise each new flow to a cluster IP, or to an external or load balancer IP that is not the
//!   node's own, is a trial. It gets a mark bit at -101, and loses it at -99.
//!   If the bit is still there after NAT, the flow never reached -99, so another program
//!   translated it at -100. That sets `retired`, and every rule that would translate, masquerade
//!   or refuse then does nothing, until a proxy clears the flag.
//! - `ahead` lets the [early](super::early) chains run. They hide node ports from kube-proxy, and a
//!   node may see no such flow for hours. So this flag lapses unless the heartbeat, or a
//!   trial that found no other proxy, renews it.
//!
//! The bit means "not yet seen by us" rather than "ours", so that whatever goes wrong with a trial
//! leaves the table serving.
//!
//! A standing rule of some other program would look like kube-proxy. So such rules are
//! [noted](crate::diverted) in the set `diverted`, and their flows retire nothing.
//!
//! IPVS comes after our DNAT, and so has [a trial of its own](super::ipvs).

use kubelane_model::Protocol;

use super::{Key, Layout};
use crate::wire::{
    rule::{Load, Rule},
    set::Set,
};

impl Layout<'_> {
    /// For -101.
    pub(super) fn start_trial(&mut self) -> Rule {
        let [cluster_ip, external] = self.to_service();
        let is_local = |is| external.clone().address_type_is_local(Load::DestinationType, is);
        let bit = self.trial_bit();
        // On the node's own addresses a hostPort, or our early chains, would look like kube-proxy.
        // So such a flow must not have the bit, even from another program.
        let rules = vec![
            cluster_ip.mark(bit, true),
            is_local(false).mark(bit, true),
            is_local(true).mark(bit, false),
        ];
        self.add("start-trial", rules);
        self.rule().flag(Set::Running, false).in_force().jump("start-trial")
    }

    /// For -99.
    pub(super) fn end_trial(&mut self) -> Rule {
        let end = |rule: Rule| rule.mark(self.trial_bit(), false).raise(Set::Ahead, AHEAD_SECONDS);
        self.add("end-trial", self.to_service().map(end).into());
        self.has_trial_bit().jump("end-trial")
    }

    /// For after NAT.
    pub(super) fn judge_trial(&mut self) -> Rule {
        let translated = self.rule().had_dnat();
        // A node-local DNS cache or a transparent proxy diverts a cluster IP to the node itself.
        let elsewhere = translated.address_type_is_local(Load::DestinationType, false);
        let explanations = [
            // A hostPort takes a cluster IP that we keep local after IPVS.
            (Load::OriginalDestination, Set::IpvsAddresses),
            (Load::OriginalDestination, Set::Diverted),
            (Load::Destination, Set::Diverted),
        ];
        let unexplained = explanations
            .into_iter()
            .fold(elsewhere, |rule, (address, set)| rule.load(address).found_in(set, false));
        let retire = unexplained.flag(Set::Running, false).raise(Set::Retired, FOR_EVER);
        self.add("retire", vec![self.rule().mark(self.trial_bit(), false), retire]);

        let cluster_ip =
            self.rule().load(Load::OriginalDestination).found_in(Set::ClusterIps, true);
        let external = Protocol::ALL.map(|protocol| {
            self.rule().original_key(Key::Address, protocol).found_in(Set::External, true)
        });
        let on_trial = [cluster_ip].into_iter().chain(external);
        self.add("judge-trial", on_trial.map(|rule| rule.goto("retire")).collect());
        self.has_trial_bit().jump("judge-trial")
    }

    /// Matches for a cluster IP, and for an external or load balancer IP's frontend.
    fn to_service(&self) -> [Rule; 2] {
        let cluster_ip = self.rule().load(Load::Destination).found_in(Set::ClusterIps, true);
        [cluster_ip, self.rule().key_in(Key::Address, Set::External)]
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

    /// On a flow to anything but a Service's address the bit is another program's, and must stay.
    pub(super) fn has_trial_bit(&self) -> Rule {
        self.rule().load(Load::Mark).has_any(self.trial_bit(), true)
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
