//! The way from a Service's address to the nodes, as the cloud holds it now.

use std::net::SocketAddr;

use kubelane_controller::{Hop, Port};
use kubelane_rest::printable;

use crate::{
    cloud::Cloud,
    failure::Failure,
    observe::find,
    reconcile::features,
    resources::{Listener, Member, Pool, State, Tree},
    scope::{Scope, published},
};

pub async fn trace(cloud: &impl Cloud, scope: &Scope<'_>) -> Result<Vec<Hop>, Failure> {
    let features = features(cloud, scope).await?;
    let Some(balancer) = find::serving(cloud, scope, features).await?.balancer else {
        let trouble = "no load balancer exists; the Service's Events say why";
        return Ok(vec![hop("address", scope.name.clone(), [(true, trouble.into())], Vec::new())]);
    };
    Ok(vec![address(scope, &find::tree(cloud, scope, balancer).await?)])
}

fn address(scope: &Scope<'_>, tree: &Tree) -> Hop {
    let balancer = &tree.balancer;
    let vips: Vec<_> = balancer.vips().map(|(address, _)| address.to_string()).collect();
    let floating = tree.floating.as_ref().map(|f| format!("floating IP {} to ", f.label()));
    let text = format!(
        "{}VIP {} of {} load balancer {} ({})",
        floating.unwrap_or_default(),
        vips.join(" and "),
        printable(&balancer.provider),
        printable(&balancer.name),
        balancer.id
    );
    let astray =
        published(scope.service).into_iter().find(|a| tree.addresses().all(|held| held != *a));
    let astray = astray
        .map(|a| format!("the Service publishes {a}, which does not lead here; see its Events"));
    let troubles = [
        (
            balancer.provisioning_status == State::Error,
            "it is in ERROR; have the cloud's operator fail it over".into(),
        ),
        (balancer.admin_state_up == Some(false), DISABLED.into()),
        (astray.is_some(), astray.unwrap_or_default()),
        (balancer.provisioning_status.is_pending(), "Octavia is still working on it; wait".into()),
    ];
    let own = scope.listeners(tree);
    let port = |port: &Port| match own.iter().find(|l| l.socket() == (port.protocol, port.port)) {
        Some(found) => listener(scope, tree, found, port),
        None => {
            let trouble = "the Service has no listener here; its Events say why".into();
            hop(
                "listener",
                format!("{} port {}", port.protocol, port.port),
                [(true, trouble)],
                Vec::new(),
            )
        }
    };
    hop("address", text, troubles, scope.service.ports.iter().map(port).collect())
}

fn listener(scope: &Scope<'_>, tree: &Tree, listener: &Listener, port: &Port) -> Hop {
    let mut text = format!("{} port {}", printable(&listener.protocol), listener.protocol_port);
    if listener.allowed_cidrs.iter().any(|cidr| !cidr.ends_with("/0")) {
        text += &format!(", only from {}", printable(&listener.allowed_cidrs.join(", ")));
    }
    let pool = tree.pool_of(listener);
    if let Some(pool) = pool {
        text += &format!(
            ", sent on as {} by {}",
            printable(&pool.protocol),
            printable(&pool.lb_algorithm)
        );
    }
    let failed = |state| state == State::Error;
    let troubles = [
        (
            failed(listener.provisioning_status)
                || pool.is_some_and(|p| failed(p.provisioning_status)),
            FAILED.into(),
        ),
        (
            [listener.admin_state_up, pool.and_then(|p| p.admin_state_up)].contains(&Some(false)),
            DISABLED.into(),
        ),
        (
            pool.is_none_or(|pool| pool.members.is_empty()),
            "it has no members; check the nodePort and the node-selector".into(),
        ),
    ];
    hop("listener", text, troubles, pool.map(|pool| probe(scope, pool, port)).into_iter().collect())
}

fn probe(scope: &Scope<'_>, pool: &Pool, port: &Port) -> Hop {
    let text = pool.monitor.as_ref().map_or("none".into(), |monitor| {
        let path = monitor.url_path.as_deref().map(|path| format!(" {path}")).unwrap_or_default();
        printable(&format!("{}{path} every {} s", monitor.kind, monitor.delay))
    });
    let blind = "the policy is Local, so nodes with no pod drop their share; annotate the Service with loadbalancer.openstack.org/enable-health-monitor=true";
    let members = pool.members.iter().map(|found| member(scope, found, port)).collect();
    hop("probe", text, [(scope.service.local && pool.monitor.is_none(), blind.into())], members)
}

fn member(scope: &Scope<'_>, member: &Member, port: &Port) -> Hop {
    let socket = member.address.map(|address| SocketAddr::new(address, member.protocol_port));
    let mut nodes = scope.cluster.nodes.iter();
    let node = nodes.find(|node| node.addresses.iter().any(|(_, a)| member.address == Some(*a)));
    let text = format!(
        "{} at {}{}, {}",
        printable(node.map_or(&member.name, |node| &node.name)),
        socket.map(|socket| socket.to_string()).unwrap_or_default(),
        member.monitor_port.map(|port| format!(", probed on {port}")).unwrap_or_default(),
        printable(&member.operating_status)
    );
    // Under the Local policy a node with no pod is meant to fail.
    let down = member.operating_status == "ERROR" && !scope.service.local;
    let troubles = [
        (node.is_none(), "no node has this address; the next pass removes it".into()),
        (
            port.node_port != Some(member.protocol_port),
            "this is not the Service's nodePort; the next pass corrects it".into(),
        ),
        (member.provisioning_status == State::Error, FAILED.into()),
        (member.admin_state_up == Some(false), DISABLED.into()),
        (down, "it fails the probe; check the node's proxy and security groups".into()),
    ];
    hop("member", text, troubles, Vec::new())
}

/// Takes the first trouble that holds.
fn hop<const N: usize>(
    kind: &'static str,
    text: String,
    troubles: [(bool, String); N],
    next: Vec<Hop>,
) -> Hop {
    let trouble = troubles.into_iter().find_map(|(holds, trouble)| holds.then_some(trouble));
    Hop { kind, text, trouble, next }
}

const DISABLED: &str = "it was disabled by hand, and stays so until someone enables it";
const FAILED: &str = "it is in ERROR; the next pass writes it again";
