//! Legacy iptables, where a table is read and replaced whole.

mod edit;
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

use self::{edit::Edit, table::Table};
use super::{
    Error, Removed, keyword,
    rule::Verdict,
    static_chains::{Repair, wanted::Wanted},
};

/// Removes kube-proxy's Service rules, each table in one step.
pub fn remove(family: Family, removed: &mut Removed, dry_run: bool) -> Result<(), Error> {
    for name in TABLES {
        let counts = rewrite(family, name, dry_run, |table| table.without_kube_proxy(name))?;
        removed.iptables_legacy.add(counts.unwrap_or_default());
    }
    Ok(())
}

/// Puts the static chains right in the tables that are there, each table in one step.
pub fn repair(
    family: Family,
    wanted: &[Wanted],
    create: bool,
    dry_run: bool,
) -> Result<Vec<Repair<'_>>, Error> {
    let mut done = Vec::new();
    for chains in wanted.chunk_by(|a, b| a.table == b.table) {
        let edit = |table: &Table| {
            let repairs = plan(table, chains, create);
            (!repairs.is_empty()).then(|| (table.repaired(&repairs), repairs))
        };
        done.extend(rewrite(family, chains[0].table, dry_run, edit)?.into_iter().flatten());
    }
    Ok(done)
}

/// Whether the host keeps any rule here. Empty tables prove nothing, since a listing makes them.
pub fn is_in_use(families: &[Family]) -> Result<bool, Error> {
    Ok(table_sizes(families)?.iter().any(|table| table.is_in_use))
}

/// What can be known of a table without reading its rules.
#[derive(PartialEq)]
pub struct TableSize {
    size: u32,
    is_in_use: bool,
}

/// One for each table that is there.
pub fn table_sizes(families: &[Family]) -> Result<Vec<TableSize>, Error> {
    let mut table_sizes = Vec::new();
    for &family in families {
        for name in loaded(family)? {
            table_sizes.push(retry(family, "read", name, || {
                let (extra, size) = sockopt::measure(family, name)?;
                Ok(TableSize { size, is_in_use: extra > 0 || drops(&fetch(family, name)?) })
            })?);
        }
    }
    Ok(table_sizes)
}

/// Reads a table, if it is there.
pub fn read(family: Family, name: &str) -> Result<Option<Table>, Error> {
    let is_there = loaded(family)?.contains(&name);
    is_there.then(|| retry(family, "read", name, || fetch(family, name))).transpose()
}

fn plan<'a>(table: &Table, chains: &'a [Wanted], create: bool) -> Vec<Repair<'a>> {
    chains.iter().filter_map(|chain| Repair::plan(chain, table.find(chain.name), create)).collect()
}

fn drops(table: &Table) -> bool {
    let mut rules = (0..table::HOOKS).flat_map(|hook| table.built_in_rules(hook));
    rules.any(|rule| rule.verdict == Verdict::Refuse)
}

/// Asking the kernel for any other table would load its module and create it.
fn loaded(family: Family) -> Result<Vec<&'static str>, Error> {
    let path = format!("/proc/thread-self/net/{}_tables_names", keyword(family));
    match fs::read_to_string(&path) {
        Ok(names) => Ok(TABLES.into_iter().filter(|t| names.lines().any(|n| n == *t)).collect()),
        Err(source) if source.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        Err(source) => Err(Error::Io { action: format!("read {path}"), source }),
    }
}

/// Replaces a table with what `edit` makes of it, if anything, and keeps its counters.
fn rewrite<T>(
    family: Family,
    name: &str,
    dry_run: bool,
    edit: impl Fn(&Table) -> Option<(Edit, T)>,
) -> Result<Option<T>, Error> {
    // The lock stalls others, so it is taken only when there is something to write.
    let planned = read(family, name)?.as_ref().and_then(&edit).map(|(_, outcome)| outcome);
    if dry_run || planned.is_none() {
        return Ok(planned);
    }
    let _lock = lock()?;
    retry(family, "rewrite", name, || {
        let table = fetch(family, name)?;
        let Some((Edit { image, origins }, outcome)) = edit(&table) else { return Ok(None) };
        let counters = sockopt::replace(family, name, &image, table.len())?;
        let kept = origins.iter().map(|origin| origin.map(|at| counters[at]).unwrap_or_default());
        // The rules are in: lost counts are no reason to report that they are not.
        if let Err(error) = sockopt::add_counters(family, name, &Vec::from_iter(kept)) {
            tracing::warn!(%error, %family, table = name, "legacy iptables counters were reset");
        }
        Ok(Some(outcome))
    })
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

pub const TABLES: [&str; 3] = ["nat", "filter", "mangle"];
const ATTEMPTS: usize = 50;
const PAUSE: Duration = Duration::from_millis(10);
const LOCK_WAIT: Duration = Duration::from_secs(15);
