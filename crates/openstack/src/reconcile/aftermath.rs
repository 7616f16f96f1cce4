//! After the cloud has refused a step that it would be harmful to repeat.

use std::time::Instant;

use jiff::Timestamp;
use kubelane_rest::{ErrorKind, printable};
use serde_json::Value;

use crate::{
    apply::Executor,
    cloud::{Cloud, list},
    failure::{Attempt, Failure},
    memory::{Memory, Refused, Unattachable},
    observe::find,
    plan::reason,
    resources::{FloatingIp, Port, moment},
    scope::Scope,
    session::Resource,
};

/// Notes the refusal of `tree`, which was sent at `sent`, and names the port that it may have left.
///
/// Octavia keeps the VIP port that it had already made, named for a balancer id that it never
/// tells us. The port of someone else's create that is under way looks just the same, so none is
/// deleted.
pub async fn of_balancer(
    executor: &Executor<'_, impl Cloud>,
    scope: &Scope<'_>,
    tree: &Value,
    sent: Instant,
    failure: &Failure,
) {
    let Failure::Cloud { error, .. } = failure else { return };
    let lasting = error.kind() == ErrorKind::Invalid;
    if !(lasting || error.kind() == ErrorKind::Quota || error.status() == Some(500)) {
        return;
    }
    let request = lasting.then(|| (tree.clone(), failure.to_string()));
    let refused = Refused { request, at: Instant::now() };
    executor.memory.note(&scope.service.uid, |recollection| recollection.refused = Some(refused));
    // After a first refusal the balancer goes without children, and that leaks nothing.
    if scope.recollection.refused.is_some() {
        return;
    }
    let suspects = match suspects(executor.cloud, tree, sent).await {
        Ok(names) if names.is_empty() => return,
        Ok(names) => printable(&names.join(", ")),
        Err(_) => format!("the ports named {VIP_PORT_PREFIX}<id>"),
    };
    let message = format!(
        "Octavia may have left a port when it refused the load balancer. Look at {suspects}, and delete any whose name still holds no load balancer's id after a few minutes"
    );
    executor.reporter.warn(scope.service, reason::LEFTOVER, message);
}

/// Notes that `floating` cannot take the place of the published address, and tells whether that
/// is certain.
pub fn of_swap(
    memory: &Memory,
    scope: &Scope<'_>,
    floating: &FloatingIp,
    failure: &Failure,
) -> bool {
    use ErrorKind::{Conflict, Forbidden, Invalid, NotFound, PreconditionFailed};

    let certain = [Conflict, Forbidden, Invalid, NotFound, PreconditionFailed];
    if !matches!(failure, Failure::Cloud { error, .. } if certain.contains(&error.kind())) {
        return false;
    }
    let (id, revision) = (floating.id.clone(), floating.revision_number);
    let note = Unattachable { id, revision, why: failure.to_string() };
    memory.note(&scope.service.uid, |recollection| recollection.unattachable = Some(note));
    true
}

/// The VIP ports with no balancer that appeared during the call, where it asked for one.
async fn suspects(cloud: &impl Cloud, tree: &Value, sent: Instant) -> Result<Vec<String>, Failure> {
    let margin = sent.elapsed().as_secs() + CLOCK_SKEW;
    let earliest = Timestamp::now().as_second().saturating_sub_unsigned(margin);
    let ports = list(cloud, Resource::Port, &[("device_owner", "Octavia")]).await;
    let ports: Vec<Port> = ports.attempt("read the VIP ports")?;
    let mut names = Vec::new();
    for port in ports {
        let in_place = tree["vip_network_id"] == port.network_id
            || port.addresses().any(|(_, subnet)| tree["vip_subnet_id"] == subnet);
        if in_place
            && moment(&port.created_at).is_some_and(|made| made >= earliest)
            && let Some(id) = port.name.strip_prefix(VIP_PORT_PREFIX)
            && find::by_id(cloud, id).await?.is_none()
        {
            names.push(port.name);
        }
    }
    Ok(names)
}

const VIP_PORT_PREFIX: &str = "octavia-lb-";
/// In seconds.
const CLOCK_SKEW: u64 = 60;
