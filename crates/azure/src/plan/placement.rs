//! Gives each Service of a batch its balancer, frontends and pools, oldest Service first.

use std::{collections::BTreeMap, net::IpAddr};

use super::{
    Context,
    address::{self, Address},
    limits::Ledger,
    pools, selection,
    survey::{Frontend, key},
    task::{Front, Place, Site, Task},
};
use crate::{
    arm::ResourceId,
    failure::{Failure, Warning},
    json::{Body, same},
    names,
    scope::BALANCERS,
    wanted::{Pin, Side, Wanted},
};

pub struct Placer<'a> {
    context: &'a Context<'a>,
    pub ledger: Ledger<'a>,
    /// The frontends given out so far, by balancer and name in lower case.
    fronts: BTreeMap<(String, String), Front>,
    /// The same for Services' own pools, with the UID of each one's Service.
    pools: BTreeMap<(String, String), &'a str>,
    /// The first of `fronts` at each place.
    given: BTreeMap<Spot, (String, String)>,
}

/// What two frontends cannot both have.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Spot {
    Public(ResourceId),
    Private(IpAddr),
}

impl Spot {
    fn of(site: &Site) -> Option<Self> {
        match site {
            Site::Public(id) => Some(Self::Public(id.clone())),
            Site::Private { fixed, .. } => fixed.map(Self::Private),
        }
    }
}

impl<'a> Placer<'a> {
    pub fn new(context: &'a Context<'a>, ledger: Ledger<'a>) -> Self {
        let (fronts, pools, given) = Default::default();
        Self { context, ledger, fronts, pools, given }
    }

    pub fn place(
        &mut self,
        task: &Task<'a>,
        wanted: Wanted,
    ) -> Result<(Place, Vec<Warning>), Failure> {
        let context = self.context;
        let choose = if wanted.internal { address::private } else { address::public };
        let addresses = wanted.sides.iter().map(|side| choose(context, task, &wanted, side));
        let addresses = addresses.collect::<Result<Vec<_>, _>>()?;
        let pinned = wanted.sides.iter().zip(&addresses).find_map(|(side, address)| {
            address.holder.filter(|_| matches!(side.pin, Pin::Address(_) | Pin::Name(_)))
        });
        let planned = addresses.iter().find_map(|address| self.planned(&wanted, address));
        let name = match planned {
            Some(((balancer, _), _)) if pinned.is_none() && context.scope.is_multiple() => {
                balancer.clone()
            }
            _ => selection::select(context, task, &wanted, pinned, |name| self.ledger.rules(name))?,
        };
        // A balancer that its list lacks must not be written as new.
        let present = context.scope.confirm(BALANCERS, &context.scope.balancer_id(&name))?;
        let current = task.frontends.iter().map(|frontend| frontend.balancer);
        if let Some(other) = current.chain(present).find(|lb| !context.scope.has_our_sku(&lb.body))
        {
            return Err(Failure::blocked(format!(
                "load balancer {} is not of the {} SKU; upgrade it, or change loadBalancerSku",
                other.id.name(),
                context.scope.sku()
            )));
        }
        let balancer = present.map_or_else(|| context.scope.balancer_id(&name), |lb| lb.id.clone());
        let held: Vec<_> = addresses.iter().filter_map(|address| address.holder).collect();
        let mut place = Place { wanted, balancer, fronts: Vec::new() };
        for (index, address) in addresses.into_iter().enumerate() {
            let front = self.front(task, &place, &place.wanted.sides[index], address, &held)?;
            place.fronts.push(front);
        }
        let warnings = self.ledger.admit(task, &place)?;
        for front in &place.fronts {
            self.fronts.insert(key(&place.balancer, &front.name), front.clone());
            if let Some(spot) = Spot::of(&front.site) {
                self.given.entry(spot).or_insert_with(|| key(&place.balancer, &front.name));
            }
            self.pools.insert(key(&place.balancer, &front.pool), &task.service.uid);
        }
        Ok((place, warnings))
    }

    /// The new frontend that an earlier Service of the batch is to get for the same address.
    fn planned(&self, wanted: &Wanted, address: &Address) -> Option<(&(String, String), &Front)> {
        let is_pinned = |ip| wanted.sides.iter().any(|side| side.pin == Pin::Address(ip));
        let is_shared = match &address.site {
            Site::Public(_) => true,
            Site::Private { fixed, .. } => fixed.is_some_and(is_pinned),
        };
        self.at(&address.site)
            .filter(|(_, front)| is_shared && address.holder.is_none() && !front.exists)
    }

    fn at(&self, site: &Site) -> Option<(&(String, String), &Front)> {
        self.fronts.get_key_value(self.given.get(&Spot::of(site)?)?)
    }

    fn front(
        &self,
        task: &Task,
        place: &Place,
        side: &Side,
        mut address: Address,
        held: &[&Frontend],
    ) -> Result<Front, Failure> {
        let (family, balancer) = (side.family, &place.balancer);
        let pool = self.pool(task, balancer, side);
        if let Some(frontend) = address.holder.filter(|frontend| frontend.is_on(balancer)) {
            let name = frontend.name().to_owned();
            if self.fronts.get(&key(balancer, &name)).is_some_and(|front| !front.exists) {
                return Err(Failure::blocked(format!("frontend {name} is being replaced")));
            }
            return Ok(Front {
                family,
                name,
                site: address.site,
                exists: true,
                address: address.known,
                pool,
            });
        }
        if let Some(((on, _), front)) = self.at(&address.site) {
            match &mut address.site {
                // Two Services show one address in their status. The older one keeps it.
                Site::Private { fixed, .. } if side.pin == Pin::None => {
                    (*fixed, address.known) = (None, None)
                }
                _ if same(on, balancer.name()) => return Ok(Front { pool, ..front.clone() }),
                _ => {
                    return Err(Failure::blocked(format!(
                        "the address is in use on load balancer {on}"
                    )));
                }
            }
        }
        let is_free = |name: &String| {
            let is_replaced = |frontend: &&Frontend| {
                frontend.is_on(balancer)
                    && same(frontend.name(), name)
                    && frontend.is_only_for(&task.stamps)
                    && !held.iter().any(|kept| std::ptr::eq(*kept, *frontend))
            };
            !self.fronts.contains_key(&key(balancer, name))
                && !place.fronts.iter().any(|front| same(&front.name, name))
                && (self.context.survey.frontend(balancer, name).is_none()
                    || task.frontends.iter().any(is_replaced))
        };
        let stem = names::frontend(task.service, place.wanted.subnet.as_deref());
        let name = names::candidates(&stem, task.service, family).find(is_free);
        let name = name.ok_or_else(|| Failure::blocked(format!("the name {stem} is taken")))?;
        Ok(Front { family, name, site: address.site, exists: false, address: address.known, pool })
    }

    /// A name does not prove a pool to be a Service's own: `a-b/c` and `a/b-c` give the same.
    fn pool(&self, task: &Task, balancer: &ResourceId, side: &Side) -> String {
        let (scope, service) = (self.context.scope, task.service);
        if !(scope.is_multiple() && service.local) {
            return names::cluster_pool(&scope.cluster.name, side.family);
        }
        let [usual, unique] = names::own_pools(service, side.family);
        let survey = self.context.survey;
        let is_anothers = survey.pool(balancer, &unique).is_some()
            || survey.pool(balancer, &usual).is_some_and(|(pool, users)| {
                users.iter().any(|rule| !task.stamps.contains(&names::stamp_of(rule.name())))
                    || users.is_empty() && !pools::is_empty(pool)
            });
        let is_taken = is_anothers
            || usual.len() > names::LONGEST
            || names::cluster_pool_family(&scope.cluster.name, &usual).is_some()
            || self.pools.get(&key(balancer, &usual)).is_some_and(|uid| *uid != service.uid);
        if is_taken { unique } else { usual }
    }
}
