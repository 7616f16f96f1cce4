//! How fast new connections are made: through a Service, past the proxy, and with no proxy.
//!
//! The three take turns in short rounds, so that whatever disturbs the machine touches all alike.

use std::{
    io::ErrorKind,
    net::SocketAddr,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use kubelane_testbed::POD_PORTS;
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::{
    kernel,
    measure::*,
    probe::{Probe, move_to},
    report::Column,
    stage::Stage,
    workload::App,
};

pub fn measure(stage: &Stage, column: &mut Column) -> Result<()> {
    let spread = |address: fn(&App) -> SocketAddr| {
        stage.apps().filter(|app| app.leads()).map(|app| address(&app).into()).collect()
    };
    let direct = |app: &App| (app.oldest(), POD_PORTS[0]).into();
    let mut lanes = [
        Lane::new(&stage.probe, spread(App::frontend)),
        Lane::new(&stage.probe, spread(direct)),
        Lane::new(&stage.bare, spread(direct)),
    ];
    // On a thread of its own, because it is tied to one core.
    stage.probe.client.enter(|| {
        let mut core = CpuSet::new();
        core.set(sched_getcpu());
        sched_setaffinity(None, &core)?;
        take_turns(stage, &mut lanes, stage.run.phase / 10)?;
        for lane in &mut lanes {
            lane.rates.clear();
            lane.handshakes.clear();
        }
        take_turns(stage, &mut lanes, stage.run.phase)
    })?;

    let [service, direct, bare] = &lanes;
    for (measure, lane) in [(SERVICE_RATE, service), (DIRECT_RATE, direct), (BARE_RATE, bare)] {
        column.set(measure, percentile(&lane.rates, 50));
    }
    let shares = [service, direct].map(|lane| {
        Vec::from_iter(lane.rates.iter().zip(&bare.rates).map(|(rate, bare)| rate / bare))
    });
    column.set(SERVICE_SHARE, percentile(&shares[0], 50));
    column.set(DIRECT_SHARE, percentile(&shares[1], 50));
    column.set(SHARE_MARGIN, shares.iter().filter_map(|shares| margin(shares)).reduce(f64::max));
    column.set(FIRST_MEDIAN, percentile(&service.handshakes, 50));
    column.set(FIRST_P99, percentile(&service.handshakes, 99));
    Ok(())
}

fn take_turns(stage: &Stage, lanes: &mut [Lane; 3], length: Duration) -> Result<()> {
    let (node, start) = (&stage.cluster.node1, Instant::now());
    // Each follows each other equally often.
    while start.elapsed() < length {
        [0, 1, 2, 0, 2, 1].into_iter().try_for_each(|index| lanes[index].round())?;
    }
    let [count, most] = ["count", "max"].map(|name| kernel::conntrack(node, name));
    let (count, most) = (count?, most?);
    ensure!(most == 0 || count < most - most / 50, "conntrack filled up; raise nf_conntrack_max");
    Ok(())
}

struct Lane<'a> {
    probe: &'a Probe,
    targets: Vec<SockAddr>,
    made: usize,
    /// Connections a second, for each round.
    rates: Vec<f64>,
    /// In seconds, for each connection.
    handshakes: Vec<f64>,
}

impl<'a> Lane<'a> {
    fn new(probe: &'a Probe, targets: Vec<SockAddr>) -> Self {
        Self { probe, targets, made: 0, rates: Vec::new(), handshakes: Vec::new() }
    }

    fn round(&mut self) -> Result<()> {
        move_to(&self.probe.client)?;
        // The first pays for what the other lanes pushed out of the caches.
        self.connect()?;
        self.handshakes.reserve(ROUND);
        let start = Instant::now();
        for _ in 0..ROUND {
            let handshake = self.connect()?;
            self.handshakes.push(handshake.as_secs_f64());
        }
        self.rates.push(ROUND as f64 / start.elapsed().as_secs_f64());
        Ok(())
    }

    /// Five system calls and four packets, the last a reset.
    fn connect(&mut self) -> Result<Duration> {
        let target = &self.targets[self.made % self.targets.len()];
        self.made += 1;
        let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None)?;
        let start = Instant::now();
        // It says that it is in progress, and the listener tells how that ended.
        let _ = socket.connect(target);
        loop {
            match self.probe.listener().accept() {
                Ok(_accepted) => return Ok(start.elapsed()),
                Err(error) if error.kind() == ErrorKind::WouldBlock && start.elapsed() < LOST => {}
                Err(error) => {
                    let target = target.as_socket().context("a target is an IP address")?;
                    return Err(error).context(format!("a connection to {target} was lost"));
                }
            }
        }
    }
}

/// Twice the standard error of the median, judged by how much ten stretches of the phase differ.
fn margin(samples: &[f64]) -> Option<f64> {
    let stretches = samples.chunks_exact((samples.len() / 10).max(1));
    let medians: Vec<_> = stretches.filter_map(|stretch| percentile(stretch, 50)).collect();
    let count = medians.len() as f64;
    let mean = medians.iter().sum::<f64>() / count;
    let squares: f64 = medians.iter().map(|median| (median - mean).powi(2)).sum();
    (medians.len() > 1).then(|| 2.0 * (squares / (count - 1.0) / count).sqrt())
}

/// Far shorter than a time slice, so that few rounds are interrupted.
const ROUND: usize = 10;
/// Long enough for one SYN to be sent again.
const LOST: Duration = Duration::from_secs(2);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_margin_shows_drift_and_ignores_outliers() {
        let spiky: Vec<_> = (0..100).map(|n| if n % 10 == 0 { 9.0 } else { 1.0 }).collect();
        assert_eq!(margin(&spiky), Some(0.0));
        let drifting: Vec<_> = (0..100).map(|n| if n < 50 { 1.0 } else { 4.0 }).collect();
        assert_eq!(margin(&drifting), Some(1.0));
        assert_eq!(margin(&[1.0]), None);
    }
}
