//! Services against the kernel's tables.

use std::collections::HashMap;

use kubelane_model::{Abilities, Family, Name, ServiceRoutes};
use kubelane_nftables::{DataPlane, Preview, Standing, takeover};

use super::{Held, list, sentences};
use crate::{
    preview::{
        Change,
        nftables::{self, Owners, table_name},
    },
    run::RunError,
};

pub fn abilities() -> Result<Abilities, RunError> {
    Ok(Abilities::default())
}

pub fn check(services: &[ServiceRoutes]) -> Result<Vec<Held>, RunError> {
    let plane = DataPlane::open()?;
    let owners = Owners::new(services.iter());
    let mut tables = Vec::new();
    for &family in plane.families() {
        if services.iter().any(|service| uses(service, family)) {
            let shadowed = takeover::preview_removal(&[family])?.was_in_force();
            tables.push(Table::new(family, &plane.compare(family, services)?, &owners, shadowed));
        }
    }
    Ok(services.iter().map(|service| judge(service, &tables)).collect())
}

/// What is amiss in one family.
struct Table {
    family: Family,
    standing: Standing,
    /// It bears on every Service.
    fault: Option<String>,
    changes: HashMap<Name, Vec<Change>>,
    /// Whether kube-proxy's rules are there.
    shadowed: bool,
}

impl Table {
    fn new(family: Family, preview: &Preview, owners: &Owners, shadowed: bool) -> Self {
        let chains = preview.chains_lacking.iter().map(|name| format!("the rules of chain {name}"));
        let sets = preview.sets_lacking.iter().map(|name| format!("the set {name}"));
        let lacking: Vec<_> = chains.chain(sets).collect();
        let fault = match preview.standing {
            Standing::Absent => Some("is not here".into()),
            Standing::Unfit => Some("has a set of another type, or a chain at another hook".into()),
            Standing::Flagged => Some("is dormant, or owned by another program".into()),
            Standing::InForce if preview.retired => {
                Some("has retired, since kube-proxy served this node again".into())
            }
            Standing::InForce => (!lacking.is_empty()).then(|| format!("lacks {}", list(&lacking))),
        };
        let mut changes = HashMap::<_, Vec<_>>::new();
        if preview.standing == Standing::InForce {
            for change in nftables::services(preview, owners) {
                let Some(service) = change.service.clone() else { continue };
                changes.entry(service).or_default().push(change);
            }
        }
        let fault = fault.map(|fault| format!("the table {} {fault}", table_name(family)));
        Self { family, standing: preview.standing, fault, changes, shadowed }
    }
}

fn judge(service: &ServiceRoutes, tables: &[Table]) -> Held {
    let tables = || tables.iter().filter(|table| uses(service, table.family));
    let mut differences = Vec::new();
    for table in tables() {
        differences.extend(table.fault.clone());
        differences.extend(table.changes.get(&service.name).into_iter().flat_map(|c| sentences(c)));
    }
    let shadowed = tables().any(|table| table.shadowed);
    if let Some(first) = differences.first()
        && tables().all(|table| table.standing == Standing::Absent)
    {
        let cause = match shadowed {
            true => "kube-proxy's rules serve this node",
            false => "this is no node, or the proxy has not run on it",
        };
        return Held::Absent(format!("{first}: {cause}"));
    }
    differences.extend(shadowed.then(|| "kube-proxy's rules are here too, and come first".into()));
    Held::judge(differences)
}

fn uses(service: &ServiceRoutes, family: Family) -> bool {
    service.ports.iter().any(|port| port.family == family)
}
