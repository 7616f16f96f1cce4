//! One pass over one Service: observe, plan, apply, report.

mod aftermath;

use std::time::{Duration, Instant};

use kubelane_controller::{Batch, Change, Ingress, Intent, IpMode, Outcome, Retry};
use kubelane_model::parse_ip;

use crate::{
    apply::{Executor, settle},
    cloud::Cloud,
    failure::{Attempt, Failure, refuse},
    features::Features,
    memory::Memory,
    observe::{self, find, neutron::NETWORK_SEARCH},
    plan::{self, End, Plan, Serving, Status, reason},
    resources::Balancer,
    scope::Scope,
    session::Resource,
    step::Write,
    wanted::{
        Wanted,
        annotations::{ADDRESS, ID},
    },
};

/// Only reads. A real run waits for a PENDING balancer, and a dry run plans as if it had.
pub async fn make_plan(cloud: &impl Cloud, scope: &Scope<'_>, wait: bool) -> Result<Plan, Failure> {
    let wanted = (scope.service.intent != Intent::Remove).then(|| Wanted::of(scope)).transpose()?;
    let features = features(cloud, scope).await?;
    let mut waits = 0..WAITS;
    loop {
        let busy = |balancer: &&Balancer| wait && balancer.provisioning_status.is_pending();
        let pending = match &wanted {
            Some(wanted) => {
                let found = find::serving(cloud, scope, features).await?;
                // Once the Service serves, a twin that is stuck must not hold up its members.
                let unborn = scope.service.ingress.is_empty();
                let twins = found.others.iter().filter(|other| unborn && scope.is_twin(other));
                match found.balancer.iter().chain(twins).find(busy) {
                    Some(balancer) => balancer.id.clone(),
                    None => {
                        let observed = observe::observe(cloud, scope, wanted, found).await?;
                        return plan::ensure(scope, wanted, &observed, features);
                    }
                }
            }
            None => {
                let balancers = find::all(cloud, scope, features).await?;
                match balancers.iter().find(busy) {
                    Some(balancer) => balancer.id.clone(),
                    None => {
                        return plan::remove(
                            scope,
                            &observe::remains(cloud, scope, balancers).await?,
                        );
                    }
                }
            }
        };
        if waits.next().is_none() {
            return Err(Failure::Busy(pending));
        }
        settle(cloud, &pending).await?;
    }
}

pub async fn features(cloud: &impl Cloud, scope: &Scope<'_>) -> Result<Features, Failure> {
    let version = cloud.version().await.attempt("learn Octavia's version")?;
    Ok(Features::new(version, &scope.settings.lb_provider))
}

/// Returns the answer for the Service, and whether the plan changed members and nothing else.
pub async fn reconcile(
    cloud: &impl Cloud,
    scope: &Scope<'_>,
    batch: &Batch,
    memory: &Memory,
) -> (Outcome, bool) {
    let plan = match make_plan(cloud, scope, true).await {
        Ok(plan) => plan,
        Err(failure) => {
            if let Some(reason) = upstream_reason(&failure) {
                batch.reporter.warn(scope.service, reason, failure.to_string());
            }
            return (failure.outcome(), false);
        }
    };
    let is_refresh = |change: &Change| change.kind == Change::MEMBERS;
    let refresh = !plan.steps.is_empty() && plan.steps.iter().all(|step| is_refresh(&step.change));
    let outcome = carry_out(cloud, scope, &plan, batch, memory).await;
    (outcome.unwrap_or_else(|failure| failure.outcome()), refresh)
}

async fn carry_out<C: Cloud>(
    cloud: &C,
    scope: &Scope<'_>,
    plan: &Plan,
    Batch { permit, reporter, .. }: &Batch,
    memory: &Memory,
) -> Result<Outcome, Failure> {
    let service = scope.service;
    for (reason, message) in &plan.warnings {
        reporter.warn(service, reason, message.clone());
    }
    if plan.forgets_id && service.intent == Intent::Ensure {
        // Before the balancer goes, or a restart would take the Service for a stranded sharer.
        reporter.annotate(service, ID, None);
    }
    let mut executor = Executor { cloud, permit, reporter, memory, answers: Vec::new() };
    for (index, step) in plan.steps.iter().enumerate() {
        let sent = Instant::now();
        let done = executor.run(step).await;
        // A balancer that was created has an answer, whatever failed after.
        if let (Err(failure), Some(tree)) = (&done, &plan.creation)
            && matches!(step.write, Write::Create(Resource::LoadBalancer, _))
            && executor.answers.len() == index
        {
            aftermath::of_balancer(&executor, scope, tree, sent, failure).await;
        }
        if let (Err(failure), Some((attach, floating))) = (&done, &plan.swap)
            && *attach == index
            && aftermath::of_swap(memory, scope, floating, failure)
        {
            // The next plan puts the published address back, which cannot wait for a backoff.
            return Ok(Outcome::Failed {
                message: failure.to_string(),
                retry: Retry::After(AT_ONCE),
            });
        }
        done?;
    }
    match &plan.end {
        End::Removed => {
            memory.forget(&service.uid);
            reporter.annotate(service, ADDRESS, None);
            if plan.forgets_id {
                reporter.annotate(service, ID, None);
            }
            Ok(Outcome::Removed)
        }
        End::Unmet(why) => refuse!("{why}"),
        End::Serving(serving) => {
            memory.note(&service.uid, |recollection| {
                *recollection = Default::default();
                recollection.groupless = !scope.settings.manage_security_groups;
            });
            publish(&executor, scope, serving)
        }
    }
}

fn publish(
    executor: &Executor<'_, impl Cloud>,
    scope: &Scope<'_>,
    serving: &Serving,
) -> Result<Outcome, Failure> {
    let resolve = |reference| executor.resolve(reference).attempt("learn the address");
    let mut addresses = Vec::new();
    for address in &serving.addresses {
        addresses.extend(parse_ip(resolve(address)?));
    }
    let Some(first) = addresses.first() else { refuse!("the load balancer has no address") };
    executor.reporter.annotate(scope.service, ID, Some(resolve(&serving.balancer)?));
    executor.reporter.annotate(scope.service, ADDRESS, Some(&first.to_string()));
    Ok(Outcome::Ready(match &serving.status {
        Status::Hostname(name) => vec![Ingress::Hostname(name.clone())],
        Status::Suffixed(domain) => vec![Ingress::Hostname(format!("{first}.{domain}"))],
        Status::Addresses { proxied } => {
            let mode = if *proxied { IpMode::Proxy } else { IpMode::Vip };
            addresses.iter().map(|address| Ingress::Ip(*address, Some(mode))).collect()
        }
    }))
}

/// Alerts may be keyed on the Events that cloud-provider-openstack gives for these.
fn upstream_reason(failure: &Failure) -> Option<&'static str> {
    match failure {
        Failure::Invalid(invalid) if invalid.field.contains("lb-method") => {
            Some(reason::METHOD_UNKNOWN)
        }
        Failure::Cloud { attempt, .. } if attempt == NETWORK_SEARCH => {
            Some(reason::NETWORK_SEARCH_FAILED)
        }
        Failure::Exposed(_) => Some(reason::SOURCE_RANGES_IGNORED),
        _ => None,
    }
}

/// How often one pass waits for a balancer that others keep busy.
const WAITS: u32 = 3;
const AT_ONCE: Duration = Duration::from_millis(100);
