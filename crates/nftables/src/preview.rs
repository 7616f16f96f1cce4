//! What a sync would write, told by frontend. It runs the sync's own planner, and commits nothing.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    net::IpAddr,
    sync::Arc,
};

use ipnet::IpNet;
use kubelane_model::{Backend, Family, Frontend, ServiceRoutes};

use crate::{
    DataPlane, Error, Settings,
    affinity::chain::Chain,
    census::Uncounted,
    convert,
    element::{Element, List, Part, Single},
    entry::Entry,
    layout,
    observe::{Observed, Standing},
    plan::{Contents, Mirror, Sink},
    step::Step,
    wire::{
        rule::jump_target,
        set::{Names, Set},
    },
};

/// How one family's table differs from what is wanted.
#[derive(Debug)]
pub struct Preview {
    pub standing: Standing,
    /// It has stepped aside for kube-proxy.
    pub retired: bool,
    /// It has format 2, or its conversion was cut short.
    pub to_convert: bool,
    /// Fixed chains that are missing, or hold no rule.
    pub chains_lacking: Vec<String>,
    pub chains_rewritten: Vec<String>,
    /// Whether a rule goes that lets node ports answer on some address.
    pub narrows_node_ports: bool,
    /// Whether pods are to be recognised otherwise, where outside clients have no backend.
    pub strands_pods: bool,
    pub sets_lacking: BTreeSet<&'static str>,
    /// Chains and sets that go, and that no frontend leads to.
    pub unused: Vec<String>,
    /// How many elements go that we could not have written.
    pub foreign_elements: usize,
    /// Each frontend that a step touches.
    pub frontends: BTreeMap<Frontend, Shift>,
    pub cluster_ips_added: BTreeSet<IpAddr>,
    pub cluster_ips_removed: BTreeSet<IpAddr>,
    pub udp_removed: Vec<Frontend>,
}

/// None where the frontend is not served. The two are equal if only the way it is stored changes.
#[derive(Debug)]
pub struct Shift {
    pub before: Option<Conduct>,
    pub after: Option<Conduct>,
}

/// What the table does at one frontend.
#[derive(Debug, Default, PartialEq)]
pub struct Conduct {
    pub backends: BTreeSet<Backend>,
    /// For outside clients, if they have a list of their own.
    pub outside: Option<BTreeSet<Backend>>,
    pub source_ranges: Option<Vec<IpNet>>,
    /// In seconds. The inner None is a chain or an id that is not as we write it.
    pub affinity: Option<Option<u32>>,
    /// An external or load balancer IP.
    pub external: bool,
    /// With no backend it drops, rather than refuses.
    pub drops: bool,
}

impl DataPlane {
    /// What [`Self::sync`] would write now.
    pub fn preview<'a>(
        &self,
        settings: &Settings,
        services: impl Iterator<Item = &'a ServiceRoutes>,
    ) -> Result<Preview, Error> {
        let family = settings.family;
        let observed = Observed::take(&mut self.reader(), family, Uncounted::List);
        let retired = self.reader().is_raised(family, Set::Retired).map_err(Error::Read)?;
        Ok(Preview { retired, ..Preview::new(observed.map_err(Error::Read)?, settings, services) })
    }

    /// The same for some Services, where the proxy's settings are unknown. What may be due to them,
    /// or may be another Service's, is left out.
    pub fn compare(&self, family: Family, services: &[ServiceRoutes]) -> Result<Preview, Error> {
        // These call for no chain that other settings do without.
        let plainest = Settings { refuse_unserved: false, ..Settings::new(family) };
        let mut preview = self.preview(&plainest, services.iter())?;
        let own: BTreeSet<_> = services.iter().flat_map(|service| &service.cluster_ips).collect();
        preview.frontends.retain(|at, shift| shift.after.is_some() || own.contains(&at.ip));
        if preview.to_convert {
            preview.allow_second_format();
        }
        Ok(Preview {
            chains_rewritten: Vec::new(),
            narrows_node_ports: false,
            strands_pods: false,
            unused: Vec::new(),
            foreign_elements: 0,
            cluster_ips_removed: BTreeSet::new(),
            udp_removed: Vec::new(),
            ..preview
        })
    }
}

impl Preview {
    /// Leaves out what only the format accounts for. An earlier release's table serves as well.
    fn allow_second_format(&mut self) {
        let newer = ["early", "after", "retire", "heartbeat", "snat-"];
        self.chains_lacking.retain(|name| !newer.iter().any(|start| name.starts_with(start)));
        Set::FLAGS.iter().for_each(|set| _ = self.sets_lacking.remove(set.name()));
    }

    fn new<'a>(
        mut observed: Observed,
        settings: &Settings,
        services: impl Iterator<Item = &'a ServiceRoutes>,
    ) -> Self {
        let (standing, foreign_elements) = (observed.standing, observed.litter.foreign.len());
        let (before, misplaced) = (observed.contents.clone(), observed.litter.misplaced.clone());
        let to_convert =
            convert::is_due(&observed) || observed.frame.chains.contains_key("nat-postrouting");
        let narrows_node_ports = narrows_node_ports(&observed, settings);
        let loses_detector = loses_detector(&observed, settings);
        let filled = observed.frame.chains.iter().filter(|(_, chain)| !chain.rules.is_empty());
        let filled: BTreeSet<_> = filled.map(|(name, _)| name.clone()).collect();

        let (mut fixed, mut touched) = (Touched::default(), Touched::default());
        let Ok(()) = fixed.take(&observed.lay_out(settings, Names::Usual).concat());
        let Ok((mirror, udp_removed)) = observed.fill(services, &mut touched);

        let mut extras: BTreeMap<Frontend, Vec<Part>> = BTreeMap::new();
        for element in misplaced {
            let Element::Of(frontend, part) = element else { continue };
            extras.entry(frontend).or_default().push(part);
        }
        touched.frontends.extend(extras.keys());
        let rewired = sticky(&mirror.contents).filter(|(_, chain)| touched.chains.contains(chain));
        touched.frontends.extend(rewired.map(|(frontend, _)| frontend));
        let shift = |frontend| Shift {
            before: Conduct::of(&before, frontend, extras.get(&frontend).map_or(&[], |all| all)),
            after: Conduct::of(&mirror.contents, frontend, &[]),
        };
        let (chains_rewritten, chains_lacking) =
            fixed.chains.iter().map(|name| name.to_string()).partition(|n| filled.contains(&**n));
        Self {
            standing,
            retired: false,
            to_convert,
            chains_lacking,
            chains_rewritten,
            narrows_node_ports,
            strands_pods: loses_detector && shuts_out_outsiders(&mirror.contents),
            sets_lacking: &fixed.sets | &touched.sets,
            unused: unused(&mirror, &before),
            foreign_elements,
            frontends: touched.frontends.iter().map(|at| (*at, shift(*at))).collect(),
            cluster_ips_added: touched.cluster_ips_added,
            cluster_ips_removed: touched.cluster_ips_removed,
            udp_removed,
        }
    }
}

impl Conduct {
    fn of(contents: &Contents, frontend: Frontend, misplaced: &[Part]) -> Option<Self> {
        let entry = contents.entries.get(&frontend)?;
        let is_in = |set| entry.holds(&Part::Member(set));
        let mut conduct = is_in(Set::Frontends).then(|| Self {
            outside: is_in(Set::Split).then(BTreeSet::new),
            source_ranges: is_in(Set::Firewalled).then(Vec::new),
            external: is_in(Set::External),
            drops: is_in(Set::Elsewhere),
            ..Self::default()
        })?;
        for part in entry.parts().chain(misplaced.iter().cloned()) {
            match part {
                Part::Slot(List::Main, _, backend) => _ = conduct.backends.insert(backend),
                Part::Slot(List::Outside, _, backend) => {
                    conduct.outside.iter_mut().for_each(|list| _ = list.insert(backend));
                }
                Part::Allowed(range) => {
                    conduct.source_ranges.iter_mut().for_each(|all| all.push(range));
                }
                Part::Sticky(list, chain) => {
                    let seconds = affinity_seconds(contents, entry, list, &chain);
                    conduct.affinity =
                        Some(conduct.affinity.map_or(seconds, |other| other.and(seconds)));
                }
                Part::Size(..) | Part::Named(..) | Part::Id(..) | Part::Member(_) => {}
            }
        }
        Some(conduct)
    }
}

/// Takes steps in the kernel's place, and notes what they are about.
#[derive(Default)]
struct Touched {
    chains: BTreeSet<Arc<str>>,
    sets: BTreeSet<&'static str>,
    frontends: BTreeSet<Frontend>,
    cluster_ips_added: BTreeSet<IpAddr>,
    cluster_ips_removed: BTreeSet<IpAddr>,
}

impl Sink for Touched {
    type Error = Infallible;

    fn take(&mut self, steps: &[Step]) -> Result<(), Infallible> {
        for step in steps {
            let element = match step {
                Step::Add(element) | Step::Replace(element) | Step::Remove(element) => element,
                Step::AddSet(set) => {
                    self.sets.insert(set.name());
                    continue;
                }
                Step::ResetChain(name, _) => {
                    self.chains.insert(name.clone());
                    continue;
                }
                _ => continue,
            };
            match element {
                Element::Of(frontend, _) => self.frontends.insert(*frontend),
                Element::Single(Single::Twin(_)) => self.sets.insert(Set::Twins.name()),
                Element::Single(Single::ClusterIp(ip)) => match step {
                    Step::Remove(_) => self.cluster_ips_removed.insert(*ip),
                    _ => self.cluster_ips_added.insert(*ip),
                },
            };
        }
        Ok(())
    }
}

/// Each frontend, with each affinity chain that its packets can pass.
fn sticky(contents: &Contents) -> impl Iterator<Item = (Frontend, Arc<str>)> {
    contents.entries.iter().flat_map(|(frontend, entry)| {
        let reached = entry.chains().flat_map(|name| Chain::reached_from(name).map(Chain::name));
        entry.chains().cloned().chain(reached).map(|chain| (*frontend, chain))
    })
}

/// None unless the chains are as we write them, and lead to just the list's backends.
fn affinity_seconds(contents: &Contents, entry: &Entry, list: List, chain: &str) -> Option<u32> {
    let intact = |chain: Chain| contents.sticky.contains_key(&chain.name());
    let Chain::Serve(_, seconds) = Chain::named(chain)? else { return None };
    let reached = entry.affinity()?.reached(list)?;
    (Chain::reached_from(chain).all(intact)
        && reached == entry.backends(list).iter().copied().collect())
    .then_some(seconds)
}

fn unused(mirror: &Mirror, before: &Contents) -> Vec<String> {
    let used: BTreeSet<_> = sticky(before).map(|(_, chain)| chain).collect();
    let chains = mirror.retired_chains.difference(&used).map(|name| ("chain", name));
    let all = chains.chain(mirror.retired_sets.iter().map(|name| ("set", name)));
    all.map(|(kind, name)| format!("{kind} {}", name.escape_debug())).collect()
}

/// The rule that recognises pods, if there is one, is the first of its chain.
fn loses_detector(observed: &Observed, settings: &Settings) -> bool {
    let wanted = layout::chains(settings, Names::Usual)
        .into_iter()
        .find(|chain| chain.name == "address-split");
    wanted.is_some_and(|wanted| {
        let others = wanted.rules.len() - usize::from(settings.detector.is_some());
        let held = observed.frame.chains.get(&*wanted.name).map(|held| &held.rules);
        held.is_some_and(|held| held.len() > others && !wanted.rules[0].matches(&held[0]))
    })
}

/// Whether some frontend serves only those that are known for pods, or the node.
fn shuts_out_outsiders(contents: &Contents) -> bool {
    let mut all = contents.entries.keys().filter_map(|at| Conduct::of(contents, *at, &[]));
    all.any(|one| !one.backends.is_empty() && one.outside.is_some_and(|list| list.is_empty()))
}

/// Only node-port addresses make the rules that lead to node ports differ with the settings.
fn narrows_node_ports(observed: &Observed, settings: &Settings) -> bool {
    let loses_a_rule = |chain: &layout::Chain| {
        let held = observed.frame.chains.get(&*chain.name).into_iter().flat_map(|held| &held.rules);
        let mut held = held.filter(|held| jump_target(held) == Some("node-port"));
        held.any(|held| !chain.rules.iter().any(|rule| rule.matches(held)))
    };
    layout::chains(settings, Names::Usual).iter().any(|chain| match &*chain.name {
        "services" => !settings.has_node_ports_everywhere() && loses_a_rule(chain),
        "nat-output" => loses_a_rule(chain),
        _ => false,
    })
}
