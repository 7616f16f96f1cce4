use std::{
    env,
    fs::File,
    io::{Read, Write},
    net::{TcpListener, TcpStream, UdpSocket},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

use kubelane_model::Family;
use kubelane_netlink::{Bus, Socket, Writer, flags::CREATE};
use kubelane_nftables::takeover::{
    Counts, firewall_warnings, mark_for_calico, plan_marker, remove_kube_proxy, remove_marker,
};

use crate::node::{
    CLIENT, LASTING_RULES, Node, POD, PROGRAMS, connect, pod, service, service_rules,
};

#[test]
fn service_rules_go_and_all_else_stays_with_its_counters() {
    for (program, family) in PROGRAMS {
        let node = Node::new();
        node.restore(program, LASTING_RULES);
        let uncounted = |line: &str| {
            let (start, rest) = line.split_once('[').unwrap();
            format!("{start}{}", rest.split_once(']').unwrap().1)
        };
        let lasting: Vec<_> = node.save(program).iter().map(|line| uncounted(line)).collect();
        let loopback = if family == Family::V4 { "127.0.0.1:2" } else { "[::1]:2" };
        let socket = node.enter(|| UdpSocket::bind(loopback)).unwrap();
        // Twice, as kube-proxy may come back and be replaced again.
        for _ in 0..2 {
            node.restore(program, &service_rules(family, 3, 2));
            // Restoring resets the counters of policies, so a real packet is counted after it.
            socket.send_to(b"x", loopback).and_then(|_| socket.recv(&mut [0])).unwrap();
            let mut before = node.save(program);
            before.retain(|line| lasting.contains(&uncounted(line)));
            assert_eq!(before.len(), lasting.len());
            let counted = |line: &String| line.contains("KUBE-FIREWALL") && !line.contains("[0:");
            assert!(before.iter().any(counted), "{before:#?}");
            let removed = node.take_over();
            let legacy = program.ends_with("legacy");
            let tally = if legacy { removed.iptables_legacy } else { removed.iptables_nft };
            assert_eq!(tally, Counts { jumps: 6, chains: 20, emptied: 0 }, "{program}");
            assert_eq!(node.save(program), before, "{program}");
        }
        let generation = node.generation();
        assert_eq!(node.take_over().to_string(), "nothing");
        assert_eq!(node.generation(), generation);
    }
}

#[test]
fn a_chain_that_others_jump_to_is_emptied_and_their_rules_stay() {
    const SEP: &str = "KUBE-SEP-AAAAAAAAAAAAAAAA";
    let theirs = format!("-A PREROUTING -i docker0 -j KUBE-SERVICES\n-A ZONE -g {SEP}\nCOMMIT\n");
    for (program, family) in PROGRAMS {
        let [node, expected] = [Node::new(), Node::new()];
        expected.restore(program, LASTING_RULES);
        expected.restore(program, &format!("*nat\n-N KUBE-SERVICES\n-N {SEP}\n{theirs}"));
        node.restore(program, LASTING_RULES);
        node.restore(program, &service_rules(family, 3, 2));
        node.restore(program, &format!("*nat\n{theirs}"));

        let report = node.take_over().to_string();
        let end = "rules (chains: 18, jumps: 6; emptied, since others jump to them: 2)";
        assert!(report.ends_with(end), "{report}");
        assert_eq!(node.save(program), expected.save(program), "{program}");
        let generation = node.generation();
        assert!(node.take_over().is_empty());
        assert_eq!(node.generation(), generation);
    }
}

#[test]
fn only_kube_proxys_tables_of_the_families_asked_for_go() {
    let node = Node::new();
    node.run("nft 'add table inet kube-proxy; add table ip kubelane'");
    for family in Family::ALL {
        node.serve(family, "kube-proxy", -100, 1);
    }
    let removed = node.enter(|| remove_kube_proxy(&[Family::V6])).unwrap();
    assert_eq!(removed.to_string(), "nftables table ip6 kube-proxy");
    assert_eq!(node.take_over().tables, [Family::V4]);
    assert_eq!(node.run("nft list tables"), "table inet kube-proxy\ntable ip kubelane\n");
}

#[test]
fn beside_calico_kube_proxys_table_keeps_one_empty_chain_which_is_not_taken_for_kube_proxy() {
    let node = Node::new();
    let mark = || node.enter(|| mark_for_calico(Family::V4)).unwrap();
    let table = || node.run("nft list table ip kube-proxy").replace(['\n', '\t'], "");
    let marker = "table ip kube-proxy {chain replaced-by-kubelane {}}";
    assert!(!mark());
    node.run("nft add table ip calico");
    for _ in 0..2 {
        node.run("nft 'add table ip kube-proxy; add chain ip kube-proxy nat-prerouting'");
        assert!(!mark());
        assert_eq!(node.take_over().tables, [Family::V4]);
        assert_eq!(table(), marker);
        assert!(node.take_over().is_empty() && !mark());
    }
    // After a reboot Felix starts on iptables.
    node.run("nft flush ruleset");
    node.run("iptables-nft -N cali-INPUT");
    assert!(mark());
    assert_eq!(table(), marker);
}

#[test]
fn the_marker_for_calico_is_planned_just_where_it_would_be_written() {
    let kube_proxy = "nft 'add table ip kube-proxy; add chain ip kube-proxy nat-prerouting'";
    for calico in ["true", "nft add table ip calico", "iptables-nft -N cali-INPUT"] {
        for (before, also_marks) in
            [("true", false), ("true", true), (kube_proxy, false), (kube_proxy, true)]
        {
            let node = Node::new();
            let is_planned =
                || node.enter(|| plan_marker(Family::V4, also_marks)).unwrap().is_some();
            node.run(&format!("{calico}; {before}"));
            let was_planned = is_planned();
            node.take_over();
            if also_marks {
                node.enter(|| mark_for_calico(Family::V4)).unwrap();
            }
            let is_there = node.run("nft list tables").contains("kube-proxy");
            assert_eq!(
                (was_planned, is_planned()),
                (is_there, false),
                "{calico}; {before}; {also_marks}"
            );
        }
    }
}

#[test]
fn removing_the_marker_leaves_what_kube_proxy_has_written_since() {
    let node = Node::new();
    let remove = || node.enter(|| remove_marker(Family::V4)).unwrap();
    node.run("nft add table ip calico");
    node.enter(|| mark_for_calico(Family::V4)).unwrap();
    node.run("nft add chain ip kube-proxy nat-prerouting");
    assert!(remove() && !remove());
    let table = node.run("nft list table ip kube-proxy").replace(['\n', '\t'], "");
    assert_eq!(table, "table ip kube-proxy {chain nat-prerouting {}}");
}

#[test]
fn rules_reloaded_by_nft_are_still_known() {
    let node = Node::new();
    node.run(
        r#"nft 'add table ip nat; add chain ip nat KUBE-SERVICES
        add chain ip nat OUTPUT { type nat hook output priority -100; }
        add rule ip nat OUTPUT counter jump KUBE-SERVICES comment "kubernetes service portals"'"#,
    );
    assert_eq!(node.take_over().iptables_nft, Counts { jumps: 1, chains: 1, emptied: 0 });
}

#[test]
fn a_bare_node_is_not_written_to_and_gains_no_legacy_table() {
    let node = Node::new();
    let generation = node.generation();
    assert!(node.take_over().is_empty());
    assert!(node.enter(|| firewall_warnings(&Family::ALL, true)).is_empty());
    assert_eq!(node.generation(), generation);
    assert_eq!(node.run("cat /proc/net/ip_tables_names /proc/net/ip6_tables_names"), "");
}

#[test]
fn legacy_tables_are_not_written_while_another_holds_the_lock() {
    let node = Node::new();
    node.run("iptables-legacy --wait -N KUBE-SERVICES");
    let path = env::var_os("XTABLES_LOCKFILE").unwrap_or("/run/xtables.lock".into());
    let lock = File::open(path).unwrap();
    lock.lock().unwrap();
    thread::scope(|scope| {
        let takeover = scope.spawn(|| node.take_over());
        thread::sleep(Duration::from_millis(200));
        let waited = node.run("iptables-legacy-save").contains("KUBE-SERVICES");
        lock.unlock().unwrap();
        assert!(waited);
        assert_eq!(takeover.join().unwrap().iptables_legacy.chains, 1);
    });
}

#[test]
fn a_large_cluster_goes_while_another_program_keeps_writing() {
    let services =
        if env::var("KUBELANE_FULL").is_ok_and(|value| value == "1") { 10_000 } else { 400 };
    for program in ["iptables-nft", "iptables-legacy"] {
        let node = Node::new();
        node.restore(program, LASTING_RULES);
        let before = node.save(program);
        let rules = service_rules(Family::V4, services, 10);
        let (start, nat) = rules.split_once("*nat\n").unwrap();
        node.restore(program, start);
        if program.ends_with("legacy") || services > 400 {
            // With `--noflush`, iptables-nft takes time quadratic in the number of chains.
            let lasting = LASTING_RULES.split_once("*nat\n").unwrap().1.replace("COMMIT\n", "");
            node.feed(
                &format!("{program}-restore --wait --counters"),
                &format!("*nat\n{lasting}{nat}"),
            );
        } else {
            // In parts, because iptables-nft cannot send much at once without privileges.
            let lines: Vec<_> = nat.lines().filter(|line| *line != "COMMIT").collect();
            for part in lines.chunks(500) {
                node.restore(program, &format!("*nat\n{}\nCOMMIT\n", part.join("\n")));
            }
        }

        let done = AtomicBool::new(false);
        let removed = thread::scope(|scope| {
            scope.spawn(|| node.enter(|| keep_writing(&done)));
            let removed = node.enter(|| remove_kube_proxy(&Family::ALL));
            done.store(true, Relaxed);
            removed.unwrap()
        });
        assert_eq!(removed.iptables_nft.chains + removed.iptables_legacy.chains, services * 12 + 8);
        assert_eq!(node.save(program), before, "{program}");
    }
}

#[test]
fn no_connection_is_lost_and_new_ones_move_to_our_rules() {
    for (program, family) in [("nft", Family::V4), ("nft", Family::V6)].into_iter().chain(PROGRAMS)
    {
        let node = Node::new();
        let (client, server) = (node.neighbour(CLIENT), node.neighbour(POD));
        if program == "nft" {
            node.serve(family, "kube-proxy", -100, 1);
        } else {
            node.restore(program, LASTING_RULES);
            node.restore(program, &service_rules(family, 50, 2));
        }
        node.serve(family, "kubelane", -99, 2);
        // kube-proxy's rules lead to port 1 and ours to port 2, so each shows who translated.
        let listeners = [1, 2].map(|port| server.enter(|| TcpListener::bind(pod(family, port))));
        let listeners = listeners.map(Result::unwrap);
        let mut old = client.enter(|| connect(service(family))).unwrap();
        let (mut old_peer, _) = listeners[0].accept().unwrap();
        listeners.iter().for_each(|listener| listener.set_nonblocking(true).unwrap());
        // A first packet that is lost would be sent again, so the client's count of those decides.
        let resent = || client.run("awk '/^Tcp: [0-9]/ { print $13 }' /proc/net/snmp");
        let resent_before = resent();

        let mut ports = Vec::new();
        let mut probe = || {
            let _stream = connect(service(family)).unwrap();
            let mut turns = listeners.iter().cycle().take(10_000_000);
            let (stream, _) = turns.find_map(|listener| listener.accept().ok()).unwrap();
            ports.push(stream.local_addr().unwrap().port());
        };
        client.enter(|| {
            probe();
            thread::scope(|scope| {
                let takeover = scope.spawn(|| node.take_over());
                (0..5_000).take_while(|_| !takeover.is_finished()).for_each(|_| probe());
            });
            probe();
        });
        ports.dedup();
        assert_eq!(ports, [1, 2], "{program}");
        assert_eq!(resent(), resent_before, "{program}");
        pass_a_byte(&mut old, &mut old_peer);
        pass_a_byte(&mut old_peer, &mut old);
    }
}

fn pass_a_byte(from: &mut TcpStream, to: &mut TcpStream) {
    to.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
    from.write_all(b"x").unwrap();
    to.read_exact(&mut [0]).unwrap();
}

/// Commits a new table some hundreds of times a second.
fn keep_writing(done: &AtomicBool) {
    let mut socket = Socket::open(Bus::Netfilter).unwrap();
    let kinds = [libc::NFT_MSG_NEWTABLE, libc::NFT_MSG_DELTABLE].into_iter().cycle();
    for kind in kinds.take(100_000).take_while(|_| !done.load(Relaxed)) {
        let (subsystem, mut batch) = (libc::NFNL_SUBSYS_NFTABLES, Writer::new());
        let edge = [0, 0, 0, subsystem as u8];
        batch.message(libc::NFNL_MSG_BATCH_BEGIN as u16, 0, &edge, |_| {});
        batch.message((subsystem << 8 | kind) as u16, CREATE, &[1, 0, 0, 0], |table| {
            table.string(1, "busy");
        });
        batch.message(libc::NFNL_MSG_BATCH_END as u16, 0, &edge, |_| {});
        socket.execute(&batch).unwrap();
        thread::sleep(Duration::from_millis(2));
    }
}
