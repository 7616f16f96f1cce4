//! Finds the Services that a target means, with their slices, Events and pods.

use std::{
    borrow::Cow,
    cell::OnceCell,
    collections::{BTreeSet, HashMap, HashSet},
    net::IpAddr,
    rc::Rc,
};

use kubelane_model::{Name, Scheduler};
use kubelane_source::{Selection, name_of, wire};

use super::{
    ClusterReader,
    no_match::{empty_namespace, no_such_address, no_such_service, ports_of},
    service_of, within,
};
use crate::{
    error::Error,
    facts::{Event, Pod, ServiceFacts, SliceFacts, served},
    report::Check,
    target::{AddressArg, PathFilter, TargetArg, addresses, external_addresses, protocols_at},
    wording::some_of,
};

#[derive(Default)]
pub struct Matches {
    pub services: Vec<ServiceFacts>,
    /// Services that may claim the same addresses as those.
    pub conflicting: Vec<wire::Service>,
    pub filter: PathFilter,
    /// The node whose address the target is, or else that of the pod in `--from`.
    pub node: Option<String>,
    /// The target, if it is an endpoint of the Services.
    pub endpoint: Option<IpAddr>,
}

impl ClusterReader<'_> {
    pub async fn search(
        &self,
        target: Option<&TargetArg>,
        namespace: Option<&str>,
    ) -> Result<Matches, Error> {
        let mut found = Matches::default();
        match target {
            None => found.services = self.services(namespace, None, |_| true).await?,
            Some(TargetArg::Address(address)) => found = self.by_address(*address).await?,
            Some(TargetArg::Service { namespace, name, port, namespace_may_be_kind }) => {
                let name = self.full_name(namespace.as_deref(), name, *namespace_may_be_kind).await;
                let facts = self.by_name(name, port.as_deref()).await?;
                if let Some(number) = port.as_ref().and_then(|text| text.parse().ok()) {
                    found.filter.taken.extend(protocols_at(&facts.service, number));
                }
                found.services.push(facts);
                found.filter.port.clone_from(port);
            }
        }
        if let (Some(namespace), []) = (namespace, &found.services[..]) {
            return Err(Error::NoMatch(empty_namespace(namespace, &self.names(namespace).await)));
        }
        found.services.sort_by(|a, b| a.name.cmp(&b.name));
        if target.is_some() || namespace.is_some() {
            found.conflicting = self.conflicting(&found.services).await?;
        }
        if target.is_none() || found.services.len() > MAX_ASKED_SINGLY {
            self.add_slices_and_events(&mut found.services, false).await?;
            self.note_gaps_in_files(&mut found.services);
            if found.services.iter().any(has_own_pods) {
                let why = "they are read only for a few Services at a time. Name one.";
                self.skip(
                    Check::Pods,
                    PODS,
                    if self.client.is_some() { why } else { NO_PODS_IN_FILES },
                );
            }
            return Ok(found);
        }
        for facts in &mut found.services {
            self.add_slices_and_events(std::slice::from_mut(facts), true).await?;
            facts.pods = self.pods(facts).await;
        }
        self.note_gaps_in_files(&mut found.services);
        Ok(found)
    }

    /// Whether a Service gets counters or hash tables depends on all the others that want them.
    /// `default` is the node's scheduler.
    pub async fn add_pooled_services(
        &self,
        found: &mut Matches,
        default: Scheduler,
    ) -> Result<(), Error> {
        let wants =
            |service: &wire::Service| served(service).is_some_and(|it| it.needs_pool(default));
        // Of files, all Services count as conflicting already.
        if self.client.is_none() || !found.services.iter().any(|facts| wants(&facts.service)) {
            return Ok(());
        }
        let listed = self.list(Selection::default(), |s| wants(&s).then(|| s.into_owned())).await;
        let assumption = "Other Services leave enough round-robin counters and hash tables, as not all may be \
             listed.";
        found.conflicting.extend(self.or_assume(listed, assumption)?.unwrap_or_default());
        Ok(())
    }

    /// In `svc/web`, the first word is a namespace if that has such a Service, and else the kind.
    async fn full_name(&self, first: Option<&str>, name: &str, may_be_kind: bool) -> Name {
        let own = Name::new(&self.default_namespace, name);
        let Some(first) = first else { return own };
        let named = Name::new(first, name);
        let is_kind = may_be_kind && !matches!(self.service(&named).await, Ok(Some(_)));
        if is_kind { own } else { named }
    }

    async fn service(&self, name: &Name) -> Result<Option<ServiceFacts>, Error> {
        let selection = Selection::default().within(name.namespace()).named(name.name());
        let pick = |service: Cow<wire::Service>| {
            let wire::Metadata { namespace, name: own, .. } = &service.metadata;
            (own == name.name() && namespace == name.namespace())
                .then(|| ServiceFacts::new(service.into_owned()))
        };
        Ok(self.list(selection, pick).await?.pop())
    }

    async fn by_name(&self, name: Name, port: Option<&str>) -> Result<ServiceFacts, Error> {
        let Some(facts) = self.service(&name).await? else {
            let known = self.names(name.namespace()).await;
            return Err(Error::NoMatch(no_such_service(&name, &known)));
        };
        let has = |port: &str| {
            let is_in_range = |n| facts.port_ranges.iter().any(|range| range.ports.contains(&n));
            facts.service.spec.ports.iter().any(|p| port == p.name || port.parse() == Ok(p.port))
                || port.parse().is_ok_and(is_in_range)
        };
        if let Some(port) = port.filter(|port| !has(port)) {
            let ports = ports_of(&facts);
            return Err(Error::NoMatch(format!("Service {name} has no port {port}; {ports}")));
        }
        Ok(facts)
    }

    /// Of all Services, or as a last resort of those in `namespace`.
    pub(super) async fn names(&self, namespace: &str) -> Vec<Name> {
        let names =
            |selection| self.list(selection, |s: Cow<wire::Service>| Some(name_of(&s.metadata)));
        match names(Selection::default()).await {
            Ok(all) => all,
            Err(_) => names(Selection::default().within(namespace)).await.unwrap_or_default(),
        }
    }

    /// Tries the address as a Service's own, then as a node port on a node's address, then as an
    /// endpoint.
    async fn by_address(&self, address: AddressArg) -> Result<Matches, Error> {
        let mut found = Matches::default();
        if let Some(ip) = address.ip {
            let owners = self.owners_of(ip).await?.into_iter();
            let others: Vec<_>;
            (found.services, others) = owners.partition(|s| address.is_claimed_by(&s.service));
            for (facts, number) in found.services.iter().zip(address.port.into_iter().cycle()) {
                found.filter.taken.extend(protocols_at(&facts.service, number));
            }
            let (ranged, other_ports): (Vec<_>, _) = others
                .into_iter()
                .partition(|s| address.is_in(&s.port_ranges, &found.filter.taken));
            // No range is served at a node's own address, so there the port may be a node port.
            let is_external = ranged.iter().flat_map(|s| s.ranged_addresses()).any(|own| own == ip);
            if !is_external || !self.all_nodes().await?.iter().any(|node| node.has_address(ip)) {
                found.services.extend(ranged);
            }
            if !found.services.is_empty() {
                found.filter.address = Some(address);
                return Ok(found);
            }
            if !ip.is_loopback() {
                let nodes = self.all_nodes().await?;
                let Some(node) = nodes.iter().find(|node| node.has_address(ip)) else {
                    let services = match other_ports.is_empty() {
                        true => self.services_behind(ip, address.port).await?,
                        false => Vec::new(),
                    };
                    if services.is_empty() {
                        return Err(Error::NoMatch(no_such_address(address, &other_ports, &nodes)));
                    }
                    return Ok(Matches { services, endpoint: Some(ip), ..Matches::default() });
                };
                found.node = Some(node.name.clone());
            }
        }
        let host = found.node.as_ref().map_or("this host".into(), |name| format!("node {name}"));
        if address.port.is_none() {
            return Err(Error::NoMatch(format!("{address} is {host}; add a node port")));
        }
        let node_port = AddressArg { ip: None, ..address };
        found.services = self.services(None, None, |s| node_port.is_claimed_by(s)).await?;
        if found.services.is_empty() {
            let lead =
                address.ip.map_or(String::new(), |_| format!("{address} is on {host}, but "));
            return Err(Error::NoMatch(format!("{lead}no Service has {node_port}")));
        }
        (found.filter.address, found.filter.node_ip) = (Some(node_port), address.ip);
        Ok(found)
    }

    /// The Services that have this endpoint. No selector finds an address in a slice.
    async fn services_behind(
        &self,
        ip: IpAddr,
        port: Option<u16>,
    ) -> Result<Vec<ServiceFacts>, Error> {
        let has_port = |slice: &wire::Slice| {
            port.is_none_or(|port| slice.ports.iter().any(|it| it.port == i32::from(port)))
        };
        let has_it = |slice: wire::Slice| {
            slice.endpoints.iter().any(|it| it.ip() == Some(ip)).then(|| service_of(&slice))?
        };
        let mut names = match self.slices(Selection::default(), has_port, has_it).await {
            Err(error) if error.is_forbidden() => {
                self.slices(within(Some(&self.default_namespace)), has_port, has_it).await?
            }
            names => names?,
        };
        names.sort();
        names.dedup();
        let mut services = Vec::new();
        for name in &names {
            services.extend(self.service(name).await?);
        }
        Ok(services)
    }

    /// The server can select by cluster IP, but by no other address. Before Kubernetes 1.31 it
    /// refuses that selector too, with 400.
    async fn owners_of(&self, ip: IpAddr) -> Result<Vec<ServiceFacts>, Error> {
        let has_ip = |service: &wire::Service| addresses(service).any(|own| own == ip);
        match self.services(None, Some(&format!("spec.clusterIP={ip}")), has_ip).await {
            Ok(found) if !found.is_empty() => Ok(found),
            Err(Error::List { resource, source }) if source.code() != Some(400) => {
                Err(Error::List { resource, source })
            }
            _ => self.services(None, None, has_ip).await,
        }
    }

    /// With no namespace all of them, or as a last resort the user's own.
    async fn services(
        &self,
        namespace: Option<&str>,
        fields: Option<&str>,
        keep: impl Fn(&wire::Service) -> bool,
    ) -> Result<Vec<ServiceFacts>, Error> {
        let list = async |namespace: Option<&str>| {
            let selection = fields.map_or(within(namespace), |f| within(namespace).fields(f));
            let is_within = |s: &wire::Service| namespace.is_none_or(|n| n == s.metadata.namespace);
            // A copy has no spare room in its lists, which is a third of its size.
            let copy = |s: &wire::Service| ServiceFacts::new(s.clone());
            self.list(selection, |s| (is_within(&s) && keep(&s)).then(|| copy(&s))).await
        };
        match list(namespace).await {
            Err(error) if error.is_forbidden() && namespace.is_none() => {
                let own = self.default_namespace.as_str();
                self.assume(format!("Only namespace {own} matters, as others may not be listed."));
                // A different error says more, such as that the server does not know the selector.
                list(Some(own)).await.map_err(|new| if new.is_forbidden() { error } else { new })
            }
            listed => listed,
        }
    }

    async fn conflicting(&self, services: &[ServiceFacts]) -> Result<Vec<wire::Service>, Error> {
        let external: HashSet<_> =
            services.iter().flat_map(|facts| external_addresses(&facts.service)).collect();
        // An API server gives out each cluster IP and node port once. Files promise nothing.
        let has_server = self.client.is_some();
        if external.is_empty() && has_server {
            return Ok(Vec::new());
        }
        let may_conflict =
            |s: &wire::Service| !has_server || addresses(s).any(|ip| external.contains(&ip));
        let listed =
            self.list(Selection::default(), |s| may_conflict(&s).then(|| s.into_owned())).await;
        let assumption = "No other Service claims these addresses, as not all may be listed.";
        Ok(self.or_assume(listed, assumption)?.unwrap_or_default())
    }

    /// Lists each kind once for all `services`. If `is_single`, the lists ask for that one and
    /// its parts by name.
    async fn add_slices_and_events(
        &self,
        services: &mut [ServiceFacts],
        is_single: bool,
    ) -> Result<(), Error> {
        let Some(first) = services.first().map(|facts| facts.name.clone()) else { return Ok(()) };
        let is_one_namespace = services.iter().all(|s| s.name.namespace() == first.namespace());
        let namespace = is_one_namespace.then(|| first.namespace());
        self.add_slices(services, within(namespace), is_single).await?;

        if self.client.is_none() || !services.iter().any(ServiceFacts::is_load_balancer) {
            return Ok(());
        }
        let indexes: HashMap<_, _> =
            services.iter().map(|s| s.name.clone()).zip(0_usize..).collect();
        let index_of = |metadata: &wire::Metadata, name: &str| {
            indexes.get(&Name::new(&metadata.namespace, name)).copied()
        };
        let of_one = is_single.then(|| format!(",involvedObject.name={}", first.name()));
        let of_one = of_one.unwrap_or_default();
        let selection = within(namespace).fields(&format!("involvedObject.kind=Service{of_one}"));
        let pick = |event: Cow<Event>| {
            let index = index_of(&event.metadata, &event.involved_object.name)?;
            event.may_concern_load_balancer().then(|| (index, event.into_owned()))
        };
        let assumption = "No load balancer has a warning, as Events may not be listed.";
        let listed = self.or_assume(self.list(selection, pick).await, assumption)?;
        let Some(mut events) = listed else { return Ok(()) };
        events.sort_by_key(|(_, event)| event.order());
        for facts in services.iter_mut() {
            facts.events = Some(Vec::new());
        }
        for (index, event) in events {
            // A deleted Service of the same name may have left Events behind.
            let (facts, uid) = (&mut services[index], &event.involved_object.uid);
            if uid.is_empty() || *uid == facts.service.metadata.uid {
                facts.events.get_or_insert_default().push(event);
            }
        }
        Ok(())
    }

    /// A slice is read once, and shared by its own Service and all that are split to it.
    async fn add_slices(
        &self,
        services: &mut [ServiceFacts],
        selection: Selection,
        is_single: bool,
    ) -> Result<(), Error> {
        let mut users = HashMap::<Name, Vec<usize>>::new();
        for (index, facts) in services.iter().enumerate() {
            for name in facts.parts.iter().chain([&facts.name]) {
                users.entry(name.clone()).or_default().push(index);
            }
        }
        let value = match &*services {
            [facts] if is_single && facts.parts.is_empty() => format!("={}", facts.name.name()),
            [facts] if is_single => {
                let names = [&facts.name].into_iter().chain(&facts.parts).map(Name::name);
                format!(" in ({})", Vec::from_iter(names).join(","))
            }
            _ => String::new(),
        };
        let selection = selection.labels(&format!("kubernetes.io/service-name{value}"));
        let users_of = |slice: &wire::Slice| users.get(&service_of(slice)?);
        let pick = |slice| Some((users_of(&slice)?, Rc::new(SliceFacts::new(slice))));
        for (users, slice) in self.slices(selection, |it| users_of(it).is_some(), pick).await? {
            users.iter().for_each(|index| services[*index].slices.push(slice.clone()));
        }
        Ok(())
    }

    /// A Service with a UID is from a cluster. If its dump has no slice in its namespace, then
    /// slices were not dumped, as by `kubectl cluster-info dump`.
    fn note_gaps_in_files(&self, services: &mut [ServiceFacts]) {
        if self.client.is_some() {
            return;
        }
        if services.iter().any(|facts| self.manifests.mirrored.contains(&facts.name)) {
            let text =
                "The EndpointSlices match the files' legacy Endpoints, which no proxy reads.";
            self.assume(text.into());
        }
        if services.iter().any(ServiceFacts::is_load_balancer) {
            self.skip(Check::Events, "The load balancer's Events", "they are not read from files.");
        }
        let is_bare = |facts: &&mut ServiceFacts| {
            let wire::Service { metadata, spec, .. } = &facts.service;
            facts.slices.is_empty() && !metadata.uid.is_empty() && spec.r#type != "ExternalName"
        };
        let (covered, mut lacking) = (OnceCell::new(), BTreeSet::new());
        for facts in services.iter_mut().filter(is_bare) {
            let covered: &HashSet<_> =
                covered.get_or_init(|| self.manifests.slices.keys().map(Name::namespace).collect());
            facts.endpoints_are_unknown = !covered.contains(facts.name.namespace());
            lacking.extend(facts.endpoints_are_unknown.then(|| facts.name.namespace().to_owned()));
        }
        if !lacking.is_empty() {
            let why = format!(
                "the files hold no EndpointSlice in {}. Add the output of kubectl get \
                 endpointslices -A -o json.",
                some_of(lacking)
            );
            self.skip(Check::Endpoints, "The endpoints", &why);
        }
    }

    /// They only make a finding more exact, so the explanation goes on without them.
    async fn pods(&self, facts: &ServiceFacts) -> Option<Vec<Pod>> {
        if !has_own_pods(facts) {
            return None;
        }
        let mut selection = Selection::default().within(facts.name.namespace());
        let pod = facts.endpoints().next().map(|endpoint| endpoint.pod.as_deref());
        if let Some(Some(pod)) = pod {
            selection = selection.named(pod);
        }
        let why = match pod {
            _ if self.client.is_none() => NO_PODS_IN_FILES.into(),
            Some(None) => "the endpoints name no pod.".into(),
            _ => match self.list(selection, |pod: Cow<Pod>| Some(pod.into_owned())).await {
                Ok(pods) => return Some(pods),
                Err(error) if error.is_forbidden() => "this user may not list Pods.".into(),
                Err(error) => format!("{}.", kubelane_daemon::logs::chain(&error)),
            },
        };
        self.skip(Check::Pods, PODS, &why);
        None
    }
}

fn has_own_pods(facts: &ServiceFacts) -> bool {
    !facts.service.spec.selector.is_empty() && facts.parts.is_empty() && !facts.is_headless()
}

const PODS: &str = "The selector and targetPort, against the pods";
const NO_PODS_IN_FILES: &str = "Pods are not read from files.";
/// Past this many Services at one address, one list of all slices is cheaper than a list for each.
const MAX_ASKED_SINGLY: usize = 10;
