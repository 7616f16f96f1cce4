//! Legacy iptables, where a table is read and replaced whole.

mod sockopt;
mod table;

use std::{
    env,
    fs::{self, File, TryLockError},
    io,
    os::unix::fs::OpenOptionsExt,
    path::PathBuf,
    thread,
    time::{Duration, Instant},
};

use kubelane_model::Family;

use self::table::Table;
use super::{Error, Removed, Tally};

/// Removes kube-proxy's Service rules, each table in one step.
pub fn remove(family: Family, removed: &mut Removed) -> Result<(), Error> {
    for name in TABLES {
        // The lock stalls others, so it is taken only when there is something to write.
        if pending(family, name)?.is_none() {
            continue;
        }
        let _lock = lock()?;
        let tally = retry(family, "rewrite", name, || {
            let table = fetch(family, name)?;
            let Some(edit) = table.without_kube_proxy(name) else { return Ok(None) };
            let counters = sockopt::replace(family, name, &edit.image, table.len())?;
            let kept: Vec<_> = edit.origins.iter().map(|&origin| counters[origin]).collect();
            // The rules are in: lost counts are no reason to report that they are not.
            if let Err(error) = sockopt::add_counters(family, name, &kept) {
                tracing::warn!(%error, %family, table = name, "legacy iptables counters were reset");
            }
            Ok(Some(edit.tally))
        })?;
        removed.iptables_legacy.add(tally.unwrap_or_default());
    }
    Ok(())
}

/// Counts what [`remove`] would remove.
pub fn preview(family: Family, removed: &mut Removed) -> Result<(), Error> {
    for name in TABLES {
        removed.iptables_legacy.add(pending(family, name)?.unwrap_or_default());
    }
    Ok(())
}

/// Reads a table, if it is there.
pub fn read(family: Family, name: &str) -> Result<Option<Table>, Error> {
    // Asking the kernel for a table would load its module and create it.
    let prefix = if family == Family::V4 { "ip" } else { "ip6" };
    let path = format!("/proc/thread-self/net/{prefix}_tables_names");
    match fs::read_to_string(&path) {
        Ok(names) if names.lines().any(|line| line == name) => {
            retry(family, "read", name, || fetch(family, name)).map(Some)
        }
        Err(source) if source.kind() != io::ErrorKind::NotFound => {
            Err(Error::Io { action: format!("read {path}"), source })
        }
        _ => Ok(None),
    }
}

fn pending(family: Family, name: &str) -> Result<Option<Tally>, Error> {
    Ok(read(family, name)?.and_then(|table| table.without_kube_proxy(name)).map(|edit| edit.tally))
}

fn fetch(family: Family, name: &str) -> io::Result<Table> {
    Table::parse(family, sockopt::get(family, name)?)
        .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "its layout is unknown"))
}

/// The kernel says "try again" when a table has changed size between two calls.
fn retry<T>(
    family: Family,
    verb: &str,
    name: &str,
    attempt: impl Fn() -> io::Result<T>,
) -> Result<T, Error> {
    let action = format!("{verb} legacy iptables table {name} for {family}");
    for _ in 0..ATTEMPTS {
        match attempt() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => thread::sleep(PAUSE),
            outcome => return outcome.map_err(|source| Error::Io { action, source }),
        }
    }
    Err(Error::Contended { action })
}

/// Takes the lock that every iptables program takes. Closing the file releases it.
fn lock() -> Result<File, Error> {
    let path = env::var_os("XTABLES_LOCKFILE").filter(|path| !path.is_empty());
    let path = PathBuf::from(path.unwrap_or("/run/xtables.lock".into()));
    let failed = |source| Error::Io { action: format!("lock {}", path.display()), source };
    let create = |_| File::options().append(true).create(true).mode(0o600).open(&path);
    let file = File::open(&path).or_else(create).map_err(failed)?;
    let deadline = Instant::now() + LOCK_WAIT;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::Error(source)) => return Err(failed(source)),
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => thread::sleep(PAUSE),
            Err(TryLockError::WouldBlock) => return Err(Error::Locked { path }),
        }
    }
}

const TABLES: [&str; 3] = ["nat", "filter", "mangle"];
const ATTEMPTS: usize = 50;
const PAUSE: Duration = Duration::from_millis(10);
const LOCK_WAIT: Duration = Duration::from_secs(15);
