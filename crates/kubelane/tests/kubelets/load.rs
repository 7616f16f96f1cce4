//! Constant new connections, and one that is held open, for each of some probes.

use std::{
    collections::BTreeMap,
    sync::mpsc::{self, Sender, TryRecvError::Disconnected},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use kubelane_testbed::Protocol;

use crate::{
    client::Client,
    probes::{Probe, Question},
};

/// Stops when dropped, at the end of a round.
pub struct Load {
    running: Sender<()>,
    thread: JoinHandle<Tally>,
}

#[derive(Default)]
pub struct Tally {
    pub made: usize,
    /// For each probe and wrong answer, when it was given.
    pub lost: BTreeMap<String, Vec<Instant>>,
}

impl Load {
    pub fn start(probes: Vec<(Client, Probe)>) -> Self {
        let hold = |(client, probe): &(Client, Probe)| match probe.question {
            // One that cannot be opened shows among the new connections.
            Question::Connect(Protocol::Tcp, to) => client.connect(Protocol::Tcp, to).ok(),
            _ => None,
        };
        let held = Vec::from_iter(probes.iter().map(hold));
        let (running, stop) = mpsc::channel();
        let thread = thread::spawn(move || {
            let (start, mut tally) = (Instant::now(), Tally::default());
            loop {
                for ((client, probe), held) in probes.iter().zip(&held) {
                    tally.made += 1;
                    tally.note(probe, "new", connect(client, probe.question));
                    if let Some(connection) = held {
                        tally.note(probe, "held", connection.ask());
                    }
                    thread::sleep(PACE);
                }
                if stop.try_recv() == Err(Disconnected) {
                    return tally;
                }
                assert!(start.elapsed() < LIMIT, "the load was never stopped");
            }
        });
        Self { running, thread }
    }

    pub fn stop(self) -> Tally {
        drop(self.running);
        self.thread.join().unwrap()
    }
}

impl Tally {
    fn note(&mut self, probe: &Probe, kind: &str, answer: String) {
        if answer != probe.expected {
            let times = self.lost.entry(format!("{probe}: a {kind} connection got {answer:?}"));
            times.or_default().push(Instant::now());
        }
    }
}

/// What a new connection gets.
pub fn connect(client: &Client, question: Question) -> String {
    match question {
        Question::Connect(protocol, to) => client.ask(protocol, to),
        Question::Healthz(to) => client.status(to, "/healthz"),
        Question::Shell(_) => panic!("{question:?} is not a connection"),
    }
}

/// At this pace conntrack forgets a flow before its port comes round again.
const PACE: Duration = Duration::from_millis(10);
const LIMIT: Duration = Duration::from_secs(1800);
