//! DNAT for the node's own addresses ahead of hostPorts.
//!
//! A hostPort takes its port on every local address, at priority -100. kube-proxy puts its rules in
//! front of those, so a node port, or a Service's address that is bound on the node, wins.
//!
//! These chains only do DNAT. A packet that finds no backend goes on as it came: to a hostPort if
//! there is one, as under kube-proxy, and else to the chains at -99, which give the verdict.
//!
//! The flags and the trial, which detect a kube-proxy that is back, are those of
//! [`retirement`](super::retirement).

use super::{Key, Layout};
use crate::{
    element::List,
    wire::{
        rule::{Load, Rule},
        set::Set,
    },
};

impl Layout<'_> {
    pub(super) fn early(&mut self) {
        for key in [Key::Address, Key::NodePort] {
            self.early_frontend(key);
        }
        let (kept, trial) = (self.serve_kept_addresses(), self.start_trial());
        let enter =
            |rule: Rule, key| rule.flag(Set::Ahead, true).in_force().goto(&first_chain(key));
        let cluster_ips =
            self.shortcut_ranges().iter().map(|&range| self.to(range).return_to_caller());
        let mut rules: Vec<_> = kept.into_iter().chain([trial]).chain(cluster_ips).collect();
        let external = self.rule().key_in(Key::Address, Set::External);
        rules.extend([
            self.to_unspecified().return_to_caller(),
            enter(external.local(Load::DestinationType), Key::Address),
            self.to(self.loopback()).return_to_caller(),
        ]);
        rules.extend(self.to_node_port().map(|rule| enter(rule, Key::NodePort)));
        let loopback = self.to_loopback_node_port().map(|rule| enter(rule, Key::NodePort));
        self.add("early", rules);
        self.add("early-prerouting", vec![self.rule().jump("early")]);
        self.add("early-output", [self.rule().jump("early")].into_iter().chain(loopback).collect());
    }

    /// Each list is reached by one path only: older kernels validate a chain again for each
    /// path that leads to it, whenever any program adds a rule.
    fn early_frontend(&mut self, key: Key) {
        let pick = |list| {
            let mut rules = self.choose(key, list);
            rules.push(self.rule().jump(&key.draw_chain(list, 1)));
            rules
        };
        // It returns for those whom the main list serves.
        let split = format!("early-{}", key.chain("split"));
        let mut outside = vec![
            self.marking(self.rule().key(key).found_in(Set::LocalPolicy, false)).return_to_caller(),
        ];
        outside.extend(self.pod_and_node_matches().map(Rule::return_to_caller));
        outside.extend(pick(List::Outside));
        outside.push(self.rule().accept());

        let first = match key {
            // A frontend with this very address comes before a node port.
            Key::NodePort => self.rule().key_in(Key::Address, Set::Frontends).return_to_caller(),
            _ => self.check_source(key, self.rule()),
        };
        let mut rules = Vec::from_iter(self.yield_affinity(key));
        rules.extend([first, self.rule().jump(&split)]);
        rules.extend(pick(List::Main));
        rules.push(self.rule().mark(self.settings.masquerade_mark, false));
        self.add(&split, outside);
        self.add(&first_chain(key), rules);
    }
}

fn first_chain(key: Key) -> String {
    format!("early-{}", key.name())
}
