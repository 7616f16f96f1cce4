//! IPVS as kube-proxy sets it up, but made with `ipvsadm`, and a proxy on manifests. That spares the
//! guest an API server.

use std::{
    fmt::Write,
    fs,
    net::{SocketAddr, UdpSocket},
    thread,
    time::{Duration, Instant},
};

use kubelane_netlink::{Bus, Socket, Writer};

use crate::{
    flows::{Flows, call_and_close},
    node::*,
    stage::*,
};

#[test]
fn ipvs_gives_up_its_flows_with_their_marks_and_zones_and_gets_the_node_back() {
    if is_no_guest() {
        return;
    }
    let mut site = Site::new();
    let ports = [(80, 8080), (81, 8081), (82, 8080)];
    let ports =
        ports.map(|(port, to)| [Tcp, Udp].map(|it| Port::new(it, port).target(to))).concat();
    let (web, quiet) = (Service::new("web", 10), Service::new("quiet", 11));
    site.serve(&web, &Family::BOTH, &ports);
    // A hold for web's sake must not catch this one's replies.
    site.serve(&quiet, &[V4], &[Port::new(Tcp, 80).target(8082)]);
    let _responders = site.pods.each_ref().map(|pod| Responder::start(pod, [8082], false));
    let (ours, node, client) = (site.build(), &site.cluster.node1, &site.client);
    let theirs = SocketAddr::new(node.ip(V4), 7000);
    let real = site.pods[0].ip(V4);
    node.run_with_input(
        "ipvsadm -R",
        &format!("-A -t {theirs} -s rr\n-a -t {theirs} -r {real}:8080 -m\n"),
    );
    node.run("ipset create KUBE-MINE hash:ip");

    let open = Flows::start();
    open.open(client, flows(&[80, 81, 82].map(|port| on_port(port, &cluster_ips(&web))).concat()));
    open.open(&site.cluster.outside, [(Tcp, theirs)]);
    // IPVS remembers a connection for 2 minutes after its close. This one's port is used again once
    // the proxy has walked conntrack, and before its server's turn.
    let (again, to) = (client.with_same_ports(), quiet.cluster_ip(V4));
    call_and_close(client, client.connect(Udp, to).local_addr(), to);
    let (proxy, mut reused) = (ours.start(), None);
    right_after(&proxy, MOVING, || {
        proxy.paused(|| {
            assert!(!proxy.log().contains(&format!("{to}/TCP")));
            let connection = again.connect(Tcp, to);
            let remembered = format!(" {:04X} 0A60000B 0050 ", connection.local_addr().port());
            assert!(connections(node).concat().contains(&remembered));
            reused = Some((connection.ask().answer(), connection));
        });
    });
    proxy.wait_until_ready();
    open.assert_no_loss("after the takeover");
    let (first, connection) = reused.unwrap();
    assert_eq!(connection.ask().answer(), first);
    assert_eq!(field(&proxy.wait_for_log(&[MOVED, &format!("{to}/TCP")]), "flows"), "1");
    assert_marks_kept(node);
    assert_nothing_left(node, "nft");
    assert_eq!((virtual_servers(node), routed(node)), (vec![format!("-t {theirs}")], vec![]));
    assert_eq!(node.run("ipset list -name"), "KUBE-MINE\n");
    assert!(connections(node).iter().all(|entry| entry.contains(" 1B58 ")));
    open.close();

    // A cluster IP that is local for another reason costs one packet, and retires nothing.
    proxy.terminate();
    node.namespace.add_address("lo", to.ip().into()).unwrap();
    let_flags_lapse(node);
    assert_eq!(client.tcp(to), Outcome::Dropped);
    client.tcp(to).answer();
    node.namespace.remove_address("lo", to.ip().into()).unwrap();

    // No rule of kube-proxy's says here that it is done, as none would for a pod's flow.
    site.cluster.node1.run("nft add element ip6 kubelane ahead { :: }");
    site.set_up_ipvs();
    let call = || cluster_ips(&web).into_iter().for_each(|to| _ = client.tcp(to).answer());
    call();
    assert_eq!(is_retired(node), [false; 2]);
    let_flags_lapse(node);
    call();
    assert_eq!(is_retired(node), [true; 2]);
    assert_eq!(connection.ask().answer(), first);
}

#[test]
fn a_host_port_takes_no_cluster_ip_that_stays_local() {
    if is_no_guest() {
        return;
    }
    let (mut site, web) = (Site::new(), Service::new("web", 10));
    site.serve(&web, &[V4], &[Port::new(Tcp, 80)]);
    let (ours, node, to) = (site.build(), &site.cluster.node1, web.cluster_ip(V4));
    let own = node.connect(Tcp, to);
    let first = own.ask().answer();
    let proxy = serving(ours.clone());
    assert_eq!(routed(node), [to.ip().to_string()]);
    let ingress = site.cluster.pod("ingress", node);
    let rule = format!("fib daddr type local tcp dport 80 dnat to {}:8080", ingress.ip(V4));
    let chain = |hook| format!("chain {hook}s {{ type nat hook {hook} priority -100; {rule}; }}\n");
    node.run_with_input(
        "nft -f -",
        &format!("table ip ports {{\n{}{}}}", chain("prerouting"), chain("output")),
    );
    assert_eq!(site.client.tcp((node.ip(V4), 80).into()).answer().name, "ingress");

    let expect_served = || {
        for from in [&*site.client, &**node] {
            assert_ne!(from.tcp(to).answer().name, "ingress");
        }
    };
    expect_served();
    proxy.terminate();
    expect_served();
    let_flags_lapse(node);
    site.client.tcp(to).answer();
    assert_eq!(is_retired(node), [false; 2]);
    let _proxy = serving(ours);
    expect_served();
    assert_eq!(own.ask().answer(), first);
}

#[test]
fn a_second_proxy_that_asks_for_the_node_in_the_middle_of_the_move_costs_no_flow() {
    if is_no_guest() {
        return;
    }
    let mut site = Site::new();
    let services = Vec::from_iter((0..100).map(|n| Service::new(&format!("s{n}"), 10 + n)));
    services.iter().for_each(|service| site.serve(service, &[V4], &[Port::new(Tcp, 80)]));
    let (ours, node) = (site.build(), &site.cluster.node1);
    let open =
        Vec::from_iter(services.iter().map(|it| site.client.connect(Tcp, it.cluster_ip(V4))));
    let answers = || Vec::from_iter(open.iter().map(|it| it.ask().answer()));
    let before = answers();
    let first = ours.clone().start();
    first.wait_for_log(&[MOVING]);
    let second = serving(ours);
    for proxy in [&first, &second] {
        assert!(proxy.log().contains(MOVED));
    }
    assert_eq!(answers(), before);
    assert_marks_kept(node);
    assert_nothing_left(node, "nft");
}

#[test]
fn without_a_queue_packets_are_dropped_and_not_for_long_after_a_kill() {
    if is_no_guest() {
        return;
    }
    let (mut site, web) = (Site::new(), Service::new("web", 10));
    site.serve(&web, &Family::BOTH, &[Port::new(Tcp, 80)]);
    let (ours, node) = (site.build(), &site.cluster.node1);
    let mut bind = Writer::new();
    bind.message(3 << 8 | 2, 0, &[0, 0, 0x6b, 0x6c], |queue| _ = queue.bytes(1, &[1, 0, 0, 0]));
    let mut squatter = node.enter(|| Socket::open(Bus::Netfilter)).unwrap();
    squatter.execute(&bind).unwrap();
    let [_lost, kept] = Family::BOTH.map(|family| site.client.connect(Tcp, web.cluster_ip(family)));
    let first = kept.ask().answer();

    let proxy = ours.start();
    right_after(&proxy, MOVING, || {
        thread::sleep(Duration::from_millis(5));
        proxy.kill();
    });
    proxy.wait_for_log(&["WARN", "packets are dropped"]);
    let call = || site.client.tcp(web.cluster_ip(V4));
    assert_eq!(call(), Outcome::Dropped);
    wait_for("the hold to lapse", || matches!(call(), Outcome::Answered(_)).then_some(()));
    let _proxy = serving(ours);
    assert_eq!(kept.ask().answer(), first);
    assert_nothing_left(node, "nft");
}

/// The guest's clock counts instructions, so these times do not depend on the machine.
#[test]
fn ten_times_the_services_and_flows_cost_at_most_twelve_times_as_much() {
    if is_no_guest() {
        return;
    }
    // This is the guest's own. The kernel would drop a burst that its backlog has no room for.
    fs::write("/proc/sys/net/core/netdev_max_backlog", "200000").unwrap();
    // The first loads the modules.
    take_over(2);
    // As many holds at each size, or the longest would grow with their number alone.
    let [small, large] = [100, 1000].map(cost);
    println!("100 Services: {small:?}\n1,000 Services: {large:?}");
    assert!(large.busy <= small.busy * 12);
    assert!(large.median_hold <= small.median_hold + TICK);
    assert!(large.p99_hold <= small.p99_hold + TICK * 2);
    // At either size a few holds share the guest's only CPU, and then may take a second round.
    assert!(large.longest_hold <= small.median_hold * 5);
}

#[derive(Debug)]
struct Cost {
    /// The guest's CPU time for one takeover.
    busy: Duration,
    median_hold: Duration,
    p99_hold: Duration,
    longest_hold: Duration,
}

/// Of as many takeovers as move 1,000 Services together.
fn cost(count: u16) -> Cost {
    let (busy, holds): (Vec<_>, Vec<_>) = (0..1000 / count).map(|_| take_over(count)).unzip();
    let mut holds = holds.concat();
    holds.sort();
    let [median_hold, p99_hold, longest_hold] = [500, 990, 999].map(|rank| holds[rank]);
    let busy = busy.iter().sum::<Duration>() / busy.len() as u32;
    Cost { busy, median_hold, p99_hold, longest_hold }
}

/// Returns the guest's CPU time, and each hold.
fn take_over(count: u16) -> (Duration, Vec<Duration>) {
    let mut site = Site::new();
    let services = Vec::from_iter((0..count).map(|n| Service::new(&format!("s{n}"), 10 + n)));
    for (service, target) in services.iter().zip(10_000..) {
        site.serve(service, &[V4], &[Port::new(Udp, 80).target(target)]);
    }
    let (ours, node) = (site.build(), &site.cluster.node1);
    site.pods
        .iter()
        .for_each(|pod| add_rule(pod, "deaf", "input priority 0", "meta l4proto udp drop"));
    let bind = |port| UdpSocket::bind(("0.0.0.0", port)).unwrap();
    let sockets = site.client.enter(|| Vec::from_iter((20_000..20_000 + FLOWS).map(bind)));
    let send = || {
        for to in services.iter().map(|service| service.cluster_ip(V4)) {
            sockets.iter().for_each(|socket| _ = socket.send_to(b"?", to).unwrap());
        }
    };
    // The first packets would overflow the queue of those that wait for ARP.
    site.pods
        .iter()
        .for_each(|pod| _ = site.client.tcp((pod.ip(V4), POD_PORTS[0]).into()).answer());
    let arrived = Counter::new(node, "arrived", "postrouting priority 0", "meta l4proto udp");
    send();
    eventually("flows through IPVS", u64::from(count) * u64::from(FLOWS), || arrived.packets());
    node.run("nft flush chain inet marks check");

    let (started, idle_before, proxy) = (Instant::now(), idle(), ours.start());
    // Asking sooner would take the guest's only CPU in the middle of some holds.
    thread::sleep(Duration::from_secs(1) + TICK * 4 * count.into());
    wait_within(PATIENCE * 10, "the takeover", || {
        node.get(([127, 0, 0, 1], 10256), "/readyz").filter(|reply| reply.status == 200)
    });
    let (elapsed, idle) = (started.elapsed(), idle() - idle_before);
    let milliseconds =
        |line: &String| field(line, "held").trim_end_matches("ms").parse::<f64>().unwrap();
    let holds = lines_with(&proxy, MOVED);
    assert_eq!(holds.iter().find(|line| field(line, "flows") != FLOWS.to_string()), None);
    let holds =
        Vec::from_iter(holds.iter().map(|it| Duration::from_secs_f64(milliseconds(it) / 1e3)));
    assert_eq!(holds.len(), services.len());

    let moved = Counter::new(node, "moved", "forward priority 0", "ct status dnat ct mark 42");
    send();
    eventually("flows with DNAT", u64::from(count) * u64::from(FLOWS), || moved.packets());
    assert_eq!((connections(node), virtual_servers(node)), (vec![], vec![]));
    (elapsed.saturating_sub(idle), holds)
}

fn idle() -> Duration {
    let stat = fs::read_to_string("/proc/stat").unwrap();
    let hundredths = stat.split_whitespace().skip(4).take(2).map(|it| it.parse::<u64>().unwrap());
    Duration::from_millis(hundredths.sum::<u64>() * 10)
}

/// Its pods are all on the node, so no flow needs kube-proxy's masquerade.
struct Site {
    client: Pod,
    pods: [Pod; 2],
    objects: Vec<Value>,
    /// For `ipvsadm` and for `ip`.
    scripts: [String; 2],
    cluster: Cluster,
}

impl Site {
    fn new() -> Self {
        let cluster = Cluster::with_own(ApiServer::absent());
        let [client, one, two] = ["client", "one", "two"].map(|it| cluster.pod(it, &cluster.node1));
        let scripts = [String::new(), "link add kube-ipvs0 type dummy\n".into()];
        Self {
            client,
            pods: [one, two],
            objects: cluster.node1.object().objects(),
            scripts,
            cluster,
        }
    }

    fn serve(&mut self, service: &Service, families: &[Family], ports: &[Port]) {
        let mut service = service.clone().ports(ports.iter().cloned());
        if let [family] = families {
            service = service.only(*family);
        }
        self.objects.extend([service.objects(), service.slice(&self.pods).objects()].concat());
        let [servers, addresses] = &mut self.scripts;
        for &family in families {
            let ip = service.cluster_ip(family).ip();
            writeln!(addresses, "address add {ip} dev kube-ipvs0").unwrap();
            for Port { protocol, port, target, .. } in ports {
                let flag = if *protocol == Tcp { "-t" } else { "-u" };
                let server = format!("{flag} {}", SocketAddr::new(ip, *port));
                writeln!(servers, "-A {server} -s rr").unwrap();
                for real in self.pods.iter().map(|pod| SocketAddr::new(pod.ip(family), *target)) {
                    writeln!(servers, "-a {server} -r {real} -m").unwrap();
                }
            }
        }
    }

    /// Returns the proxy that is to take over: root with one capability, as in the chart.
    fn build(&self) -> Launch {
        mark_flows(&self.cluster.node1);
        self.set_up_ipvs();
        let path = self.cluster.file("all.json");
        fs::write(&path, list(self.objects.clone())).unwrap();
        let launch =
            self.cluster.proxy(&self.cluster.node1, Program::Bare(find_program("setpriv")));
        let usual = ["--kubeconfig", "--hostname-override", "--cluster-cidr", "--proxy-mode"];
        (usual.into_iter().fold(launch, Launch::without))
            .flags([
                "--bounding-set=-all,+net_admin",
                "--inh-caps=-all",
                binary!(),
                "proxy",
                VERBOSE,
            ])
            .flags(["--hostname-override=node1", "--proxy-mode=ipvs"])
            .flags([
                format!("--cluster-cidr={CLUSTER_CIDR}"),
                format!("--manifests={}", path.display()),
            ])
    }

    fn set_up_ipvs(&self) {
        let node = &self.cluster.node1;
        node.run_with_input("ipvsadm -R", &self.scripts[0]);
        node.run_with_input("ip -batch -", &self.scripts[1]);
        for name in ["conntrack", "expire_nodest_conn"] {
            node.namespace.set_sysctl(&format!("net.ipv4.vs.{name}"), "1").unwrap();
        }
    }
}

/// To each Service.
const FLOWS: u16 = 50;
/// IPVS starts to forget on a tick of the kernel's clock, so a hold is no more exact than that.
const TICK: Duration = Duration::from_millis(4);
