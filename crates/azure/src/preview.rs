//! What a real run would do, for every Service.

pub mod rehearsal;

use std::sync::Arc;

use kubelane_controller::{
    Batch, Cause, Cluster, Forbidden, Intent, Outcome, Permit, Preview, Report, Reporter, Service,
};

use crate::{
    arm::Arm,
    observe::{look, read},
    observed::Observed,
    orphans::orphans,
    plan::Lessons,
    reconcile::{Job, Next, Services, Upkeep},
    settings::Settings,
};

pub async fn preview(
    arm: &Arm,
    settings: &Settings,
    cluster: Arc<Cluster>,
) -> Result<Preview, Cause> {
    let mut observed = Observed::default();
    let orphans = look(arm, settings, &cluster, &mut observed, orphans).await?;
    let (reporter, mut reports) = Reporter::channel();
    let mut services = cluster.services.clone();
    services.retain(|service| service.intent != Intent::Leave);
    services.sort_by_key(|service| service.created);
    let permit = Permit::new(|| Err(Forbidden::ReadOnly));
    let batch = Batch { services, cluster: cluster.clone(), permit, reporter };
    let answer = |service: &Service, outcome| batch.reporter.answer(service, outcome);
    let mut job = Services::new(settings, &batch, Lessons::default(), &answer);
    rehearse(arm, &mut job, &mut observed).await;
    let current = || cluster.clone();
    let mut upkeep = Upkeep::new(settings, &current, &batch.reporter);
    rehearse(arm, &mut upkeep, &mut observed).await;
    upkeep.skipped.iter().for_each(|node| tracing::warn!("left out of its pools: {node}"));
    upkeep.outcome()?;

    let mut preview = Preview { orphans, ..Preview::default() };
    let name = |uid: String| batch.services.iter().find(|s| s.uid == uid).map(|s| s.name.clone());
    while let Ok(report) = reports.try_recv() {
        match report {
            Report::Changing(change) => preview.changes.push(change),
            Report::Warn { uid, message, .. } => {
                preview.warnings.extend(name(uid).zip(Some(message)))
            }
            Report::Answer { uid, outcome: Outcome::Failed { message, .. } } => {
                preview.refusals.extend(name(uid).zip(Some(message)));
            }
            _ => {}
        }
    }
    Ok(preview)
}

/// Runs the job against `observed` alone, reading from Azure only what that lacks.
async fn rehearse(arm: &Arm, job: &mut (impl Job + Send), observed: &mut Observed) {
    loop {
        match job.next(observed) {
            Next::Read(reads) => read(arm, observed, reads).await,
            Next::Apply(steps) => {
                for step in &steps {
                    job.announce(step);
                    job.finished(step, observed, Ok(()));
                    rehearsal::apply(observed, step);
                }
            }
            Next::Pause => observed.settle(),
            Next::Done => return,
        }
    }
}
