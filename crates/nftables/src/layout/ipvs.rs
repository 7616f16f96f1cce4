//! The rules for a node that comes from IPVS, or goes back to it.
//!
//! IPVS gets a packet only if its destination is a local address and nobody has done DNAT. So a
//! stopped table [retires](super::retirement) for it in three steps:
//!
//! 1. A flow on trial whose cluster IP is local is a sign of `kube-ipvs0`. But kube-proxy binds the
//!    addresses one by one, long before it has all its servers and its masquerade. So the flow is
//!    served as usual, and only does not renew `ahead`.
//! 2. kube-proxy writes its iptables rules last. If those have marked the flow for masquerade, it is
//!    left untranslated. They mark no pod's flow, so one is also left once `ahead` has lapsed.
//! 3. If IPVS then sends it on to a backend, the table retires. If not, the packet is dropped and
//!    `ahead` is raised, so that the client's next try is served by us.

use super::{
    Key, Layout,
    filter::STATE_NEW,
    retirement::{AHEAD_SECONDS, FOR_EVER},
};
use crate::wire::{
    STATUS_DNAT,
    rule::{Load, Rule},
    set::Set,
};

impl Layout<'_> {
    /// For -99.
    pub(super) fn offer_to_ipvs(&mut self) -> Rule {
        let marked = self.rule().load(Load::Mark).has_any(self.settings.masquerade_mark, true);
        // An address that we keep local is no sign of anything: IPVS may be half taken apart.
        let lapsed = self.rule().flag(Set::Ahead, false).destined_for(Set::IpvsAddresses, false);
        let end_trial = self.rule().mark(self.trial_bit(), false);
        self.add("offer-to-ipvs", vec![marked.accept(), lapsed.accept(), end_trial]);
        let on_trial = self.has_trial_bit().destined_for(Set::ClusterIps, true);
        on_trial.local(Load::DestinationType).jump("offer-to-ipvs")
    }

    /// For -101. A hostPort takes its port on every local address, and kube-proxy's rule that kept
    /// cluster IPs from it is gone. So the addresses that we keep local are served ahead of it.
    pub(super) fn serve_kept_addresses(&mut self) -> Option<Rule> {
        if !self.settings.has_ipvs_addresses {
            return None;
        }
        // The node calls from a cluster IP only while `kube-ipvs0` has it: kube-proxy may be back.
        let stopped = self.rule().flag(Set::Running, false);
        let on_trial = stopped.load(Load::Source).found_in(Set::ClusterIps, true);
        let mut rules = vec![on_trial.return_to_caller()];
        rules.extend(self.yield_affinity_to_ipvs());
        rules.extend(self.mark_cluster_ip_as_source());
        rules.push(self.rule().key_in(Key::Address, Set::Frontends).goto("address"));
        self.add("early-kept", rules);
        let kept = self.rule().destined_for(Set::IpvsAddresses, true);
        let kept = kept.destined_for(Set::ClusterIps, true);
        Some(kept.flag(Set::Ahead, true).in_force().jump("early-kept"))
    }

    /// For after NAT. IPVS sends a packet through the output hook with its new destination. So does
    /// the kernel with our own refusal, which has the refused flow's entry but is not new.
    pub(super) fn retire_for_ipvs(&self) -> Rule {
        let flow = self.untranslated().load(Load::CtState).has_any(STATE_NEW, true);
        let flow = flow.flag(Set::Running, false).load(Load::OriginalDestination);
        let sent_on = flow.found_in(Set::ClusterIps, true).destined_for(Set::ClusterIps, false);
        sent_on.raise(Set::Retired, FOR_EVER)
    }

    /// New flows that IPVS has not taken, and that are about to reach the node's own sockets.
    pub(super) fn after_ipvs(&mut self) {
        let stopped = self.untranslated().flag(Set::Running, false).in_force();
        let offered =
            stopped.destined_for(Set::ClusterIps, true).key_in(Key::Address, Set::Frontends);
        // A Service's address must not lead to whatever listens on all of the node's. The addresses
        // outlast us, so this rule does not retire.
        let kept = self.rule().destined_for(Set::IpvsAddresses, true);
        let rules = vec![offered.raise(Set::Ahead, AHEAD_SECONDS).drop_packet(), kept.reject()];
        self.add("left-by-ipvs", rules);
        self.add("after-ipvs", vec![self.in_state(STATE_NEW).goto("left-by-ipvs")]);
    }

    /// While a cluster IP is local, the node calls it from that very address, to which no backend on
    /// another node can reply. With a detector such a client is masqueraded anyway, as no pod.
    pub(super) fn mark_cluster_ip_as_source(&self) -> Option<Rule> {
        let from = self.rule().load(Load::Source).found_in(Set::ClusterIps, true);
        let rule = self.marking(from.destined_for(Set::ClusterIps, true));
        self.cluster_ip_marking().is_none().then_some(rule)
    }

    fn untranslated(&self) -> Rule {
        self.rule().load(Load::CtStatus).has_any(STATUS_DNAT, false)
    }
}

impl Rule {
    fn destined_for(self, addresses: Set, expected: bool) -> Self {
        self.load(Load::Destination).found_in(addresses, expected)
    }
}
