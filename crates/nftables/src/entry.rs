//! What the kernel holds for one frontend, and the steps from one such state to another.

use std::{borrow::Cow, collections::BTreeSet, net::IpAddr, ops::RangeInclusive, sync::Arc};

use kubelane_model::{Backend, Forwarding, Frontend, FrontendState, Policy, PortState, Target};

use crate::{
    affinity::{Affinity, PortIds, Timeout},
    dynamic_chain::DynamicChain,
    element::{Element, List, Part},
    port_blocks::{self, Block},
    ranges::Range,
    schedule::{Orders, Schedule},
    step::Step,
    wire::set::Set,
};

/// The default is a frontend of which the kernel knows nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Entry {
    main: Option<Slots>,
    /// Boxed, since few frontends have any and a hash table has much room to spare.
    extras: Option<Box<Extras>>,
    /// A bit for each set that holds the frontend's bare key.
    memberships: u32,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Extras {
    outside: Option<Slots>,
    affinity: Option<Box<Affinity>>,
    schedule: Option<Box<Schedule>>,
    /// Sorted, as are the next two.
    allowed: Option<Arc<[Range]>>,
    ports: Option<Arc<[RangeInclusive<u16>]>>,
    blocks: Option<Arc<[Block]>>,
}

/// What the frontends of a Service port have in common, worked out once.
pub struct PortPlan<'a> {
    port: &'a PortState,
    /// The port without its ejected backends.
    serving: Cow<'a, PortState>,
    ids: Option<PortIds>,
    source_ranges: Option<&'a Arc<[Range]>>,
    orders: Option<Orders>,
    blocks: Option<Arc<[Block]>>,
}

impl<'a> PortPlan<'a> {
    /// `source_ranges` are those of its Service, split.
    pub fn new(
        port: &'a PortState,
        ejected: &BTreeSet<IpAddr>,
        ids: Option<PortIds>,
        source_ranges: Option<&'a Arc<[Range]>>,
    ) -> Self {
        let (serving, blocks) =
            (port.without(ejected), port.ranges.as_deref().map(port_blocks::split));
        Self { port, orders: Orders::of(&serving), serving, ids, source_ranges, blocks }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Slots {
    backends: Arc<[Backend]>,
    /// The size class: the number of backends, rounded up to a power of two.
    class: Option<u32>,
}

impl Entry {
    /// What a frontend needs. Backends stay in the slots that they have in `old`, where they can.
    pub fn wanted(plan: &PortPlan, state: &FrontendState, old: &Self) -> Self {
        let port = &*plan.serving;
        let affinity = plan.ids.as_ref().map(|ids| Affinity::wanted(plan.port, port, state, ids));
        let policies = policies(state);
        let [mut main, outside] = List::ALL.map(|list| {
            let policy = policies[list as usize]?;
            let backends = Some(&port.selection(policy).slots).filter(|all| !all.is_empty())?;
            let held = old.slots(list).map(|slots| &slots.backends);
            Some(Slots {
                backends: held.map_or_else(|| backends.clone(), |held| arrange(held, backends)),
                class: Some(backends.len().next_power_of_two() as u32),
            })
        });
        let is_cluster_ip = state.forwarding == Forwarding::ClusterIp;
        let is_plain =
            is_cluster_ip && affinity.is_none() && plan.orders.is_none() && plan.blocks.is_none();
        // Its `plain-N` set gives the size class, so it needs no element in `sizes`.
        let plain = main.as_ref().filter(|_| is_plain).and_then(|main| Set::plain(main.class?));
        if let (Some(main), Some(_)) = (&mut main, plain) {
            main.class = None;
        }
        // The fixed rules decide SNAT by these sets. A frontend in `LocalPolicy` has it for the
        // node's own connections; one in `External`, or a node port, for all; any other as a cluster
        // IP does.
        let sets = [
            (Set::Frontends, true),
            (Set::LocalPolicy, policies[List::Outside as usize].is_some()),
            (Set::External, !is_cluster_ip && !state.frontend.is_node_port()),
            (Set::NoLocalEndpoints, port.target(state.policy) == Target::Drop),
            (Set::Firewalled, state.source_ranges.is_some()),
            (Set::Affinity, affinity.is_some() && main.is_some()),
            (Set::AffinityOutside, affinity.is_some() && outside.is_some()),
        ];
        let sets = sets.into_iter().filter_map(|(set, member)| member.then_some(set));
        let memberships = sets.chain(plain).chain(plan.orders.iter().flat_map(Orders::sets));
        let extras = Extras {
            outside,
            affinity: affinity.map(Box::new),
            schedule: plan
                .orders
                .as_ref()
                .map(|orders| Box::new(orders.schedule(state, old.schedule()))),
            allowed: plan.source_ranges.filter(|_| state.source_ranges.is_some()).cloned(),
            ports: port.ranges.clone(),
            blocks: plan.blocks.clone(),
        };
        let extras = (extras != Extras::default()).then(|| Box::new(extras));
        Self { main, extras, memberships: memberships.map(bit).sum() }
    }

    /// Builds it from elements in the kernel. Those that cannot be part of it go to `stray`.
    pub fn observed(mut parts: Vec<Part>, mut stray: impl FnMut(Part)) -> Self {
        parts.sort_unstable();
        parts.dedup();
        let mut entry = Self::default();
        let (mut backends, mut allowed) = ([Vec::new(), Vec::new()], Vec::new());
        let (mut scheduled, mut ports, mut blocks) = (Vec::new(), Vec::new(), Vec::new());
        for part in parts {
            match part {
                Part::Slot(list, slot, backend)
                    if slot as usize == backends[list as usize].len() =>
                {
                    backends[list as usize].push(backend);
                }
                Part::Size(list, class) if entry.list(list).class.is_none() => {
                    entry.list(list).class = Some(class);
                }
                Part::Slot(..) | Part::Size(..) => stray(part),
                Part::Numbered(..) | Part::Id(..) | Part::Port(_) => {
                    entry.extras().affinity.get_or_insert_default().observe(&part);
                }
                Part::Hashed(..) | Part::Turn(..) | Part::Counter(..) => scheduled.push(part),
                Part::SourceRange(range) => allowed.push(range),
                Part::Ports(first, last) => ports.push(first..=last),
                Part::Block(block) => blocks.push(block),
                Part::Member(set) => entry.memberships |= bit(set),
            }
        }
        for (list, backends) in List::ALL.into_iter().zip(backends) {
            if !backends.is_empty() {
                entry.list(list).backends = backends.into();
            }
        }
        if !scheduled.is_empty() {
            entry.extras().schedule = Some(Box::new(Schedule::observed(scheduled, stray)));
        }
        if !allowed.is_empty() {
            entry.extras().allowed = Some(allowed.into());
        }
        if !ports.is_empty() {
            entry.extras().ports = Some(ports.into());
        }
        if !blocks.is_empty() {
            entry.extras().blocks = Some(blocks.into());
        }
        entry
    }

    /// Swaps its lists for equal ones among the sorted `known`. A restart would otherwise hold every
    /// backend twice, and that would be the process's peak of memory.
    pub fn sharing(mut self, known: &[&Arc<[Backend]>]) -> Self {
        let outside = self.extras.iter_mut().flat_map(|extras| &mut extras.outside);
        for Slots { backends, .. } in self.main.iter_mut().chain(outside) {
            if let Ok(place) = known.binary_search(&&*backends) {
                backends.clone_from(known[place]);
            }
        }
        self
    }

    pub fn backends(&self, list: List) -> &[Backend] {
        self.slots(list).map_or(&[], |slots| &slots.backends)
    }

    pub fn affinity(&self) -> Option<&Affinity> {
        self.extras.as_ref()?.affinity.as_deref()
    }

    pub fn timeout(&self) -> Option<Timeout> {
        Some(self.affinity()?.port?.timeout())
    }

    pub fn counters(&self, frontend: Frontend) -> impl Iterator<Item = DynamicChain> {
        let counters = self.schedule().into_iter().flat_map(move |it| it.counters(frontend));
        counters.map(DynamicChain::Counter)
    }

    /// The chains that its packets pass.
    pub fn chains(&self, frontend: Frontend) -> impl Iterator<Item = DynamicChain> {
        self.timeout().map(DynamicChain::Timeout).into_iter().chain(self.counters(frontend))
    }

    pub fn blocks(&self) -> &[Block] {
        self.extras.as_ref().and_then(|it| it.blocks.as_deref()).unwrap_or_default()
    }

    /// Its elements, sorted.
    pub fn parts(&self) -> impl Iterator<Item = Part> {
        self.parts_with(self.allowed())
    }

    fn allowed(&self) -> &[Range] {
        self.extras.as_ref().and_then(|it| it.allowed.as_deref()).unwrap_or_default()
    }

    fn ports(&self) -> &[RangeInclusive<u16>] {
        self.extras.as_ref().and_then(|it| it.ports.as_deref()).unwrap_or_default()
    }

    fn schedule(&self) -> Option<&Schedule> {
        self.extras.as_ref()?.schedule.as_deref()
    }

    fn parts_with(&self, allowed: &[Range]) -> impl Iterator<Item = Part> {
        let lists = || List::ALL.into_iter().filter_map(|list| Some((list, self.slots(list)?)));
        let slots = lists().flat_map(|(list, slots)| {
            (0..).zip(&*slots.backends).map(move |(slot, backend)| Part::Slot(list, slot, *backend))
        });
        let sizes = lists().filter_map(|(list, slots)| Some(Part::Size(list, slots.class?)));
        let affinity = self.affinity().into_iter().flat_map(Affinity::parts);
        let allowed = allowed.iter().copied().map(Part::SourceRange);
        let sets = (0..).zip(Set::OF_FRONTENDS).filter(|(n, _)| self.memberships >> n & 1 == 1);
        slots
            .chain(sizes)
            .chain(affinity)
            .chain(self.schedule().into_iter().flat_map(Schedule::parts))
            .chain(allowed)
            .chain(self.ports().iter().map(|ports| Part::Ports(*ports.start(), *ports.end())))
            .chain(self.blocks().iter().copied().map(Part::Block))
            .chain(sets.map(|(_, it)| Part::Member(it)))
    }

    /// The number of its elements.
    pub fn len(&self) -> usize {
        let of_list = |slots: &Slots| slots.backends.len() + slots.class.iter().len();
        List::ALL.into_iter().filter_map(|list| self.slots(list)).map(of_list).sum::<usize>()
            + self.affinity().map_or(0, Affinity::len)
            + self.schedule().map_or(0, Schedule::len)
            + self.allowed().len()
            + self.ports().len()
            + self.blocks().len()
            + self.memberships.count_ones() as usize
    }

    pub fn holds(&self, part: &Part) -> bool {
        self.find(part).as_ref() == Some(part)
    }

    /// Its element that has the key of `part`.
    pub fn find(&self, part: &Part) -> Option<Part> {
        let is_held = match *part {
            Part::Slot(list, slot, _) => {
                return Some(Part::Slot(list, slot, *self.backends(list).get(slot as usize)?));
            }
            Part::Numbered(..) | Part::Id(..) | Part::Port(_) => {
                return self.affinity()?.find(part);
            }
            Part::Hashed(..) | Part::Turn(..) | Part::Counter(..) => {
                return self.schedule()?.find(part);
            }
            Part::Ports(first, last) => self.ports().contains(&(first..=last)),
            Part::Block(block) => self.blocks().binary_search(&block).is_ok(),
            Part::Size(list, class) => self.slots(list)?.class == Some(class),
            Part::SourceRange(range) => self.allowed().binary_search(&range).is_ok(),
            Part::Member(set) => self.memberships & bit(set) != 0,
        };
        is_held.then(|| part.clone())
    }

    /// Appends the steps that turn it into `new`. The frontend serves after any prefix of them.
    ///
    /// A batch is atomic, but we cannot count on having one. `netlink_sendmsg` refuses more than the
    /// socket's send buffer, which only a process with privileges in the initial user namespace can
    /// raise at will. Large commits are also slower. So a large change takes several commits, and
    /// the process may be killed between any two. Hence the order, which is that of [`Part`]: slots
    /// are filled before a larger size class draws from them, and the key joins `frontends` last.
    /// Removal goes the opposite way, and a slot that stays is overwritten in place, so a list never
    /// has a gap.
    pub fn change_to(&self, new: &Self, frontend: Frontend, steps: &mut Vec<Step>) {
        let element = |part| Element::Of(frontend, part);
        // Most changes are of backends, and should not pay for a long list of ranges.
        let same_ranges = self.allowed() == new.allowed();
        let [old_ranges, new_ranges] =
            [self, new].map(|entry| if same_ranges { &[] } else { entry.allowed() });
        let first = steps.len();
        for part in new.parts_with(new_ranges) {
            match self.find(&part) {
                None => steps.push(Step::Add(element(part))),
                Some(held) if held != part => steps.push(Step::Replace(element(part))),
                Some(_) => {}
            }
        }
        // The frontend may be passing to another Service, whose backends must never be open to all.
        let gains = |set| !self.holds(&Part::Member(set)) && new.holds(&Part::Member(set));
        if gains(Set::Firewalled) && !gains(Set::Frontends) {
            steps[first..].sort_by_key(|step| {
                let set = step.element().map(Element::set);
                !matches!(set, Some(Set::SourceRanges(_) | Set::Firewalled))
            });
        }
        let first_removal = steps.len();
        let gone = self.parts_with(old_ranges).filter(|part| new.find(part).is_none());
        steps.extend(gone.map(element).map(Step::Remove));
        steps[first_removal..].reverse();
    }

    fn extras(&mut self) -> &mut Extras {
        self.extras.get_or_insert_default()
    }

    fn list(&mut self, list: List) -> &mut Slots {
        match list {
            List::Main => self.main.get_or_insert_default(),
            List::Outside => self.extras().outside.get_or_insert_default(),
        }
    }

    fn slots(&self, list: List) -> Option<&Slots> {
        match list {
            List::Main => self.main.as_ref(),
            List::Outside => self.extras.as_ref()?.outside.as_ref(),
        }
    }
}

/// The set of backends behind each of a frontend's lists.
pub fn policies(state: &FrontendState) -> [Option<Policy>; 2] {
    [Some(state.inside_policy), (state.policy != state.inside_policy).then_some(state.policy)]
}

/// Puts the sorted `wanted`, which may repeat an item, into slots with no gap. It moves as few as it
/// can.
pub fn arrange<T: Copy + Ord>(held: &[T], wanted: &Arc<[T]>) -> Arc<[T]> {
    let mut placed = vec![false; wanted.len()];
    let mut keeps = |item: &T| {
        let copies =
            wanted.partition_point(|it| it < item)..wanted.partition_point(|it| it <= item);
        let copies = &mut placed[copies];
        let next = copies.partition_point(|is_placed| *is_placed);
        copies.get_mut(next).map(|is_placed| *is_placed = true).is_some()
    };
    let kept: Vec<_> = (0..wanted.len()).map(|slot| held.get(slot).filter(|b| keeps(b))).collect();
    let mut unplaced = wanted.iter().zip(placed).filter(|(_, placed)| !placed).map(|(b, _)| b);
    let slots: Vec<_> =
        kept.into_iter().filter_map(|b| b.or_else(|| unplaced.next())).copied().collect();
    // Mostly the order is the model's, whose copy can then be shared.
    if *slots == **wanted { wanted.clone() } else { slots.into() }
}

fn bit(set: Set) -> u32 {
    Set::OF_FRONTENDS.iter().position(|it| *it == set).map_or(0, |place| 1 << place)
}

#[cfg(test)]
mod tests {
    use kubelane_model::samples::{history, seeded, tracker};
    use proptest::proptest;

    use super::*;

    proptest! {
        #![proptest_config(seeded(64))]

        /// Without privileges a large change takes several commits, and may end after any.
        #[test]
        fn every_prefix_of_a_change_keeps_a_list_that_had_and_will_have_backends(bursts in history()) {
            let (mut tracker, mut old) = (tracker([]), Entry::default());
            for event in bursts.into_iter().flatten() {
                tracker.apply(event);
                let services = tracker.take_changes(&[]).updates.into_iter().filter_map(|u| u.new);
                for service in services {
                    for (port, state) in service.frontends().filter(|(port, _)| port.family.holds([0; 4].into())) {
                        let ranges = state.source_ranges.as_deref().map(crate::ranges::split);
                        let new = Entry::wanted(&PortPlan::new(port, &[].into(), None, ranges.as_ref()), state, &old);
                        replay(&old, &new, state.frontend);
                        old = new;
                    }
                }
            }
        }
    }

    fn replay(old: &Entry, new: &Entry, frontend: Frontend) {
        let (mut steps, mut held) = (Vec::new(), old.parts().collect::<BTreeSet<_>>());
        old.change_to(new, frontend, &mut steps);
        // A hash table has thousands, and one in so many will do.
        let stride = steps.len() / 40 + 1;
        for (index, step) in steps.into_iter().enumerate() {
            match step {
                Step::Add(Element::Of(_, part)) => assert!(held.insert(part)),
                Step::Remove(Element::Of(_, part)) => assert!(held.remove(&part)),
                Step::Replace(Element::Of(_, part)) => {
                    assert!(held.remove(&old.find(&part).unwrap()) && held.insert(part));
                }
                other => panic!("{other:?}"),
            }
            if index % stride != 0 {
                continue;
            }
            let gap = |stray| assert!(matches!(stray, Part::Size(..)), "a gap before {stray:?}");
            let now = Entry::observed(held.iter().cloned().collect(), gap);
            for list in List::ALL {
                let serves = |e: &Entry| e.slots(list).is_some_and(|s| !s.backends.is_empty());
                assert!(serves(&now) || !serves(old) || !serves(new));
            }
        }
        assert_eq!(held.len(), new.len());
        assert!(held.into_iter().eq(new.parts()));
    }

    #[test]
    fn an_open_frontend_gets_its_source_ranges_before_its_new_backends() {
        let slot = |host| Part::Slot(List::Main, 0, backends(&[host])[0]);
        let range = Part::SourceRange(Range::new([10, 0, 0, 0].into(), 8).unwrap());
        let [served, firewalled] = [Set::Frontends, Set::Firewalled].map(Part::Member);
        let old = Entry::observed(vec![slot(1), served.clone()], drop);
        let new = Entry::observed(vec![slot(2), served, range.clone(), firewalled.clone()], drop);
        let at = Frontend::node_port(kubelane_model::Family::V4, kubelane_model::Protocol::Tcp, 80);
        let (mut steps, of) = (Vec::new(), |part| Element::Of(at, part));
        old.change_to(&new, at, &mut steps);
        assert_eq!(
            steps,
            [Step::Add(of(range)), Step::Add(of(firewalled)), Step::Replace(of(slot(2)))]
        );
    }

    fn backends(hosts: &[u8]) -> Arc<[Backend]> {
        hosts.iter().map(|host| Backend { ip: [10, 0, 0, *host].into(), port: 80 }).collect()
    }

    #[test]
    fn a_hole_is_filled_from_the_end_and_the_rest_stay() {
        assert_eq!(arrange(&backends(&[1, 2, 3, 4]), &backends(&[1, 3, 4])), backends(&[1, 4, 3]));
        assert_eq!(arrange(&backends(&[5, 9]), &backends(&[1, 5, 9])), backends(&[5, 9, 1]));
        assert_eq!(arrange(&backends(&[5, 9]), &backends(&[1, 9])), backends(&[1, 9]));
    }

    #[test]
    fn a_backend_that_is_wanted_twice_keeps_both_its_slots() {
        let held = backends(&[4, 1, 4, 2]);
        assert_eq!(arrange(&held, &backends(&[1, 3, 4, 4])), backends(&[4, 1, 4, 3]));
        assert_eq!(arrange(&held, &backends(&[1, 1, 2, 4])), backends(&[4, 1, 1, 2]));
    }

    #[test]
    fn a_backend_that_an_unfinished_write_left_in_two_slots_keeps_one() {
        assert_eq!(arrange(&backends(&[4, 4, 3]), &backends(&[1, 3, 4])), backends(&[4, 1, 3]));
    }
}
