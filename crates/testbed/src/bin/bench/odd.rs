//! Hunts for cliffs: puts each proxy through bulk operations on clusters that a seed makes up.
//!
//! Every proxy is served by the stand-in, which releases a whole bulk in one moment. A real API
//! server takes far longer to accept the writes than a proxy to follow them, and would hide every
//! difference.

mod check;
mod profile;
mod report;
mod rig;
mod script;
mod service;

use anyhow::Result;

pub use self::{
    check::Check,
    report::Report,
    rig::{Figures, Rig, Timing},
    script::{MOST_ELEMENTS, place},
    service::{CLIENTS, Ranges, Service},
};
use self::{
    profile::Profile,
    report::{Seed, Size, Trial},
    script::{Operation, Script},
};
use crate::contender::Contender;

#[derive(Clone, Copy)]
pub struct Plan {
    pub elements: u32,
    /// For Kubelane. A peer has one.
    pub rounds: u32,
    pub peers_at_both_sizes: bool,
    pub timing: Timing,
}

/// Ours is the first of the contenders.
pub fn measure(seed: u64, plan: &Plan, contenders: &[Contender]) -> Result<Seed> {
    let profile = Profile::of(seed);
    let profile = if contenders.len() == 1 { profile.with_steering() } else { profile };
    let scripts = [1, 10].map(|scale| Script::new(&profile, plan.elements, scale));
    let run = |contender, script: &Script| {
        let round = trial(contender, plan.timing, &profile, script)?;
        eprintln!(
            "seed {seed}, {} Services, {}: {}",
            script.resident.len(),
            round.name,
            round.times()
        );
        round.failure.iter().for_each(|failure| eprintln!("{failure}"));
        anyhow::Ok(round)
    };
    // The sizes take turns, so that the machine's drift does not pass for growth.
    let mut rounds = [Vec::new(), Vec::new()];
    for _ in 0..plan.rounds {
        for (script, rounds) in scripts.iter().zip(&mut rounds) {
            if rounds.iter().all(Trial::is_whole) {
                rounds.push(run(&contenders[0], script)?);
            }
        }
    }
    let size = |script: &Script, mut rounds: Vec<Trial>, has_peers: bool| {
        let ours = rounds.pop_if(|it| !it.is_whole()).unwrap_or_else(|| Trial::median(&rounds));
        let peers = contenders[1..].iter().filter(|_| has_peers).map(|peer| run(peer, script));
        let elements = script.resident.iter().map(Service::elements).sum();
        let (services, peers) = (script.resident.len(), peers.collect::<Result<_>>()?);
        anyhow::Ok(Size { services, elements, ours, peers })
    };
    let [small, large] = rounds;
    let sizes =
        [size(&scripts[0], small, true)?, size(&scripts[1], large, plan.peers_at_both_sizes)?];
    Ok(Seed { seed, profile, sizes })
}

/// A failure of the proxy is part of the result.
fn trial(
    contender: &Contender,
    timing: Timing,
    profile: &Profile,
    script: &Script,
) -> Result<Trial> {
    let mut rig = Rig::new(contender, timing, profile.families(), &script.resident)?;
    let mut trial = Trial { name: contender.name(), ..Trial::default() };
    trial.failure = follow(&mut rig, script, &mut trial).err().map(|error| format!("{error:#}"));
    rig.stop().map(|()| trial)
}

fn follow(rig: &mut Rig, script: &Script, trial: &mut Trial) -> Result<()> {
    let mut last = rig.start(&script.resident)?;
    trial.operations.insert(Operation::ColdStart, last);
    let mut before: &[Service] = &[];
    for (operation, after) in &script.steps {
        // After an operation that was given up, a fresh start may still reach the next.
        if !last.finished && (before.is_empty() || !rig.start(before)?.finished) {
            break;
        }
        last = rig.change(before, after)?;
        trial.operations.insert(*operation, last);
        before = after;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use kubelane_testbed::{Family, PATIENCE, find_program};

    use super::*;
    use crate::contender::Peer;

    /// So the objects mean to another program what the checks take them to mean.
    #[test]
    fn a_real_proxy_meets_the_checks_of_an_odd_cluster_and_no_false_one() {
        let (peer, profile) = (Contender::KubeProxy(Peer::Nftables), Profile::of(SEED));
        let timing = Timing { limit: PATIENCE, sync_period: Duration::from_secs(30) };
        let script = Script::new(&profile, 200, 1);
        let real = trial(&peer, timing, &profile, &script).unwrap();
        assert!(real.is_whole(), "{real:?}");
        for (operation, figures) in real.operations {
            assert!(figures.seconds > 0.0 && figures.cpu_seconds > Some(0.0), "{figures:?}");
            assert_eq!(figures.hold_seconds.is_none(), operation == Operation::ColdStart);
        }

        let broken = Contender::Kubelane(find_program("false"));
        let broken = trial(&broken, timing, &profile, &script).unwrap();
        assert!(broken.operations.is_empty() && broken.failure.unwrap().contains("it ended with"));

        // The server has none of these Services.
        let timing = Timing { limit: Duration::from_secs(1), ..timing };
        let mut rig = Rig::new(&peer, timing, &Family::BOTH, &[]).unwrap();
        assert!(!rig.start(&script.resident).is_ok_and(|figures| figures.finished));
        rig.stop().unwrap();
    }

    const SEED: u64 = 1;
}
