//! The CPU time and memory of a process together with its children.

use std::{collections::BTreeMap, fs, io, path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};

/// Watches one process. Proxies start programs, but those start none.
pub struct Usage {
    pid: u32,
    /// Whether each running process is its child. Not every kernel lists children.
    known: BTreeMap<u32, bool>,
}

impl Usage {
    pub fn of(pid: u32) -> Self {
        Self { pid, known: BTreeMap::new() }
    }

    /// User and system time so far. Only that of ended children is rounded, to a clock tick.
    pub fn cpu(&mut self) -> Result<Duration> {
        loop {
            let ended = self.stat()?.ended_ticks;
            let running: Duration = self.children()?.into_iter().filter_map(cpu_clock).sum();
            let own = cpu_clock(self.pid).context("cannot read the proxy's CPU clock")?;
            // Otherwise a child ended meanwhile, and may have been missed.
            if self.stat()?.ended_ticks == ended {
                return Ok(own + running + TICK * ended);
            }
        }
    }

    /// In bytes: what all hold now, or the most that the process alone has ever held.
    pub fn memory(&mut self) -> Result<u64> {
        let name = self.stat()?.name;
        let mut total = status(self.pid, "VmRSS:").context("cannot read the proxy's memory")?;
        for child in self.children()? {
            // Until it takes a name of its own, a child shows its parent's memory.
            if Stat::read(child).is_some_and(|child| child.name != name) {
                total += status(child, "VmRSS:").unwrap_or(0);
            }
        }
        Ok(total.max(status(self.pid, "VmHWM:").unwrap_or(0)))
    }

    fn stat(&self) -> Result<Stat> {
        let stat = Stat::read(self.pid).context("the proxy is gone")?;
        ensure!(!stat.exited, "the proxy has exited");
        Ok(stat)
    }

    fn children(&mut self) -> io::Result<Vec<u32>> {
        let entries = fs::read_dir("/proc")?.flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let is_child = |pid| match self.known.get(&pid) {
            Some(known) => *known,
            None => Stat::read(pid).is_some_and(|stat| stat.parent == self.pid),
        };
        self.known = pids.map(|pid| (pid, is_child(pid))).collect();
        Ok(self.known.iter().filter_map(|(pid, child)| child.then_some(*pid)).collect())
    }
}

/// Tells whether one thread has run.
pub struct ThreadClock(PathBuf);

impl ThreadClock {
    pub fn find(pid: u32, name: &str) -> Result<Self> {
        let mut threads = fs::read_dir(format!("/proc/{pid}/task"))?.flatten().map(|t| t.path());
        let named = |thread: &PathBuf| {
            fs::read_to_string(thread.join("comm")).is_ok_and(|comm| comm.trim() == name)
        };
        let thread = threads.find(named).with_context(|| format!("it has no thread {name}"))?;
        Ok(Self(thread.join("schedstat")))
    }

    /// It differs once the thread has run, or has waited for a core.
    pub fn read(&self) -> Result<String> {
        fs::read_to_string(&self.0).with_context(|| format!("cannot read {}", self.0.display()))
    }
}

#[derive(Debug, PartialEq)]
struct Stat {
    name: String,
    exited: bool,
    parent: u32,
    ended_ticks: u32,
}

impl Stat {
    fn read(pid: u32) -> Option<Self> {
        Self::parse(&fs::read_to_string(format!("/proc/{pid}/stat")).ok()?)
    }

    fn parse(line: &str) -> Option<Self> {
        let (name, rest) = line.split_once('(')?.1.rsplit_once(") ")?;
        let fields: Vec<_> = rest.split(' ').collect();
        // Numbered as in proc(5).
        let field = |number: usize| fields.get(number - 3)?.parse::<u32>().ok();
        let (parent, ended_ticks) = (field(4)?, field(16)? + field(17)?);
        Some(Self { name: name.into(), exited: rest.starts_with('Z'), parent, ended_ticks })
    }
}

fn status(pid: u32, field: &str) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let figure = status.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"))?;
    Some(figure.trim().parse::<u64>().ok()? * 1024)
}

/// `/proc` has this only in ticks, and an idle proxy uses less than one.
#[allow(unsafe_code)]
fn cpu_clock(pid: u32) -> Option<Duration> {
    let (pid, mut clock, mut time) = (pid.try_into().ok()?, 0, libc::timespec::default());
    // SAFETY: each call only writes to the variable that it is lent.
    let read = unsafe {
        libc::clock_getcpuclockid(pid, &mut clock) == 0
            && libc::clock_gettime(clock, &mut time) == 0
    };
    read.then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// `USER_HZ` is 100 on every architecture that runs Kubernetes.
const TICK: Duration = Duration::from_millis(10);

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use kubelane_testbed::wait_for;

    use super::*;

    #[test]
    fn a_stat_line_is_read_whatever_the_name() {
        let stat = Stat::parse("7 (a) b) S 3 7 7 0 -1 4194560 10 20 0 0 100 200 30 4 20 0 1");
        let name = "a) b".into();
        assert_eq!(stat, Some(Stat { name, exited: false, parent: 3, ended_ticks: 34 }));
    }

    #[test]
    fn children_count_while_they_run_and_after() {
        // `dd` fills its buffer, and then blocks on a pipe that nobody reads.
        let script = "dd if=/dev/urandom bs=64M count=1 iflag=fullblock; read -r _";
        let mut shell = Command::new("sh");
        shell.args(["-c", script]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut shell = shell.spawn().unwrap();
        let mut usage = Usage::of(shell.id());
        wait_for("the child's memory", || (usage.memory().unwrap() > 64 << 20).then_some(()));
        let running = usage.cpu().unwrap();
        assert!(running > cpu_clock(shell.id()).unwrap());

        shell.stdout.take();
        wait_for("the child's end", || usage.children().unwrap().is_empty().then_some(()));
        assert!(usage.cpu().unwrap() + 2 * TICK >= running);
        shell.stdin.take();
        shell.wait().unwrap();
        assert!(usage.cpu().is_err());
    }
}
