//! What a dry run says of the addresses on `kube-ipvs0`. That takes no IPVS in the kernel.

use kubelane_model::{Family, Scheduler, plan::DryRun};
use kubelane_nftables::{Owners, takeover::Ipvs};

use crate::node::Node;

#[test]
fn service_addresses_that_no_route_covers_are_named() {
    let node = Node::new();
    let _router = node.neighbour(1);
    node.0.add_bridge("kube-ipvs0").unwrap();
    let bind = |net: &str| node.0.add_address("kube-ipvs0", net.parse().unwrap()).unwrap();
    let route = |net: &str| node.0.add_route(net.parse().unwrap(), None, "to1").unwrap();
    let named = || {
        let (ipvs, mut plan) = (Ipvs::new(&Family::ALL, &[], Scheduler::Random), DryRun::default());
        node.enter(|| ipvs.plan(&Owners::default(), &mut plan)).unwrap();
        let warnings = plan.warnings.iter().filter(|it| it.message.contains("no route"));
        let address = |text: &str| Some(text.split_once("such as ")?.1.split_once(',')?.0.into());
        warnings.map(|it| address(&it.message).unwrap()).collect::<Vec<String>>()
    };

    // IPv6 has no route either, but no Service.
    (1..=7).for_each(|host| bind(&format!("10.96.0.{host}/32")));
    bind("198.18.0.1/32");
    bind("fe80::1/128");
    assert_eq!(named(), ["10.96.0.1"]);
    route("10.96.0.0/29");
    assert_eq!(named(), ["198.18.0.1"]);
    route("0.0.0.0/0");
    assert_eq!(named(), [""; 0]);

    node.run("ip route add blackhole 198.18.0.0/24");
    bind("fd00:96::1/128");
    assert_eq!(named(), ["198.18.0.1", "fd00:96::1"]);
    route("fd00:96::/112");
    assert_eq!(named(), ["198.18.0.1"]);
}
