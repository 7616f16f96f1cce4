//! Finds the address and the node of the pod in `--from`.

use std::{borrow::Cow, net::IpAddr};

use kubelane_model::{Family, Name, parse_ip};
use kubelane_source::{Selection, wire};

use super::{ClusterReader, search::Matches};
use crate::{
    error::Error,
    facts::Pod,
    target::{ClientArg, PodArg},
};

impl ClusterReader<'_> {
    /// A pod with no namespace is sought in the user's own, and then in the target's.
    pub async fn add_client(&self, found: &mut Matches, pod: &PodArg) -> Result<(), Error> {
        let of_target = found.services.first().map(|facts| facts.name.namespace());
        let mut namespaces = match &pod.namespace {
            Some(namespace) => vec![namespace.as_str()],
            None => Vec::from_iter([&*self.default_namespace].into_iter().chain(of_target)),
        };
        namespaces.dedup();
        let mut places = Vec::new();
        for namespace in &namespaces {
            if places.is_empty() {
                places = self.places_of(&Name::new(namespace, &pod.name)).await?;
            }
        }
        let asked = found.filter.address.and_then(|it| it.ip).or(found.filter.node_ip);
        let of_service =
            found.services.first().and_then(|it| parse_ip(&it.service.spec.cluster_ip));
        let family = asked.or(of_service).map(Family::of);
        places.sort_by_key(|(ip, _)| Some(Family::of(*ip)) != family);
        let Some((ip, node)) = places.into_iter().next() else {
            let (name, namespaces) = (&pod.name, namespaces.join(" or "));
            return Err(Error::Usage(format!(
                "--from: found no address for pod {name} in namespace {namespaces}; give \
                 pod/NAMESPACE/NAME, or the pod's IP"
            )));
        };
        (found.filter.from, found.filter.is_from_pod) = (Some(ClientArg::At(ip, None)), true);
        found.node = found.node.take().or(node);
        Ok(())
    }

    /// Files give no Pods, and the proxy's account may list none. There a slice may name the pod.
    async fn places_of(&self, pod: &Name) -> Result<Vec<(IpAddr, Option<String>)>, Error> {
        let selection = Selection::default().within(pod.namespace());
        let of_pod = |pod: Cow<Pod>| {
            Some(Vec::from_iter(pod.addresses().map(|ip| (ip, pod.node().map(Into::into)))))
        };
        match self.list(selection.clone().named(pod.name()), of_pod).await {
            Ok(places) if self.client.is_some() => return Ok(places.concat()),
            Err(error) if !error.is_forbidden() => return Err(error),
            _ => {}
        }
        let is_within = |slice: &wire::Slice| slice.metadata.namespace == pod.namespace();
        let in_slice = |slice: wire::Slice| {
            let endpoint =
                slice.endpoints.into_iter().find(|it| it.target_ref.name == pod.name())?;
            Some((endpoint.ip()?, endpoint.node_name))
        };
        match self.slices(selection, is_within, in_slice).await {
            Err(error) if error.is_forbidden() => Ok(Vec::new()),
            places => places,
        }
    }
}
