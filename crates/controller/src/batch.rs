//! One piece of work for a provider, and its answers.

use std::{sync::Arc, time::Duration};

use tokio::sync::{
    mpsc::{self, UnboundedReceiver},
    oneshot,
};

use crate::{Change, Cluster, Ingress, Permit, Service};

#[derive(Clone)]
pub struct Batch {
    /// The Services to work on, oldest first. None has [`Intent::Leave`](crate::Intent::Leave).
    /// What the cloud holds for any other Service must stay as it is.
    pub services: Vec<Arc<Service>>,
    pub cluster: Arc<Cluster>,
    /// To be checked just before each write to the cloud, and before each retry of one.
    pub permit: Permit,
    pub reporter: Reporter,
}

/// Tells the loop of progress as it happens, so that no Service waits for the rest of its batch.
#[derive(Clone)]
pub struct Reporter {
    sink: Arc<dyn Fn(ReporterMessage) + Send + Sync>,
    backlog: Arc<dyn Fn() -> bool + Send + Sync>,
}

pub(crate) enum ReporterMessage {
    Report(Report),
    /// Asks to be told once the annotations reported so far for this Service have been written.
    Flush {
        uid: String,
        done: oneshot::Sender<Result<(), String>>,
    },
}

impl Reporter {
    /// For a dry run or a test, in which every annotation counts as written at once.
    pub fn channel() -> (Self, UnboundedReceiver<Report>) {
        Self::offline(Ok(()))
    }

    /// For a test in which no annotation can be written.
    pub fn refusing() -> (Self, UnboundedReceiver<Report>) {
        Self::offline(Err("cannot annotate the Service".into()))
    }

    pub(crate) fn new(sink: impl Fn(ReporterMessage) + Send + Sync + 'static) -> Self {
        Self { sink: Arc::new(sink), backlog: Arc::new(|| false) }
    }

    fn offline(flushed: Result<(), String>) -> (Self, UnboundedReceiver<Report>) {
        let (sender, reports) = mpsc::unbounded_channel();
        let reporter = Self::new(move |message| match message {
            ReporterMessage::Report(report) => _ = sender.send(report),
            ReporterMessage::Flush { done, .. } => _ = done.send(flushed.clone()),
        });
        (reporter, reports)
    }

    /// Sets what answers [`Self::has_backlog`].
    pub fn with_backlog(self, backlog: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { backlog: Arc::new(backlog), ..self }
    }

    /// Whether Services are due that cannot start yet. A batch that is only waiting for the cloud
    /// can yield to them, by answering [`Outcome::Waiting`].
    pub fn has_backlog(&self) -> bool {
        (self.backlog)()
    }

    /// Announces a change just before it is written. The loop logs it.
    pub fn changing(&self, change: Change) {
        self.send(Report::Changing(change));
    }

    /// Sets an annotation, or removes it. Nothing is sent if the Service already agrees.
    pub fn annotate(&self, service: &Service, key: &str, value: Option<&str>) {
        let (uid, key, value) = (service.uid.clone(), key.into(), value.map(Into::into));
        self.send(Report::Annotate { uid, key, value });
    }

    /// Like [`Self::annotate`], but returns once the cluster has it. Use it before a write to the
    /// cloud that could not be found or undone, after a kill, without the annotation.
    pub async fn record(
        &self,
        service: &Service,
        key: &str,
        value: Option<&str>,
    ) -> Result<(), String> {
        self.annotate(service, key, value);
        let (done, flushed) = oneshot::channel();
        (self.sink)(ReporterMessage::Flush { uid: service.uid.clone(), done });
        flushed.await.unwrap_or_else(|_| Err("the Service is not in this batch".into()))
    }

    /// Puts a Warning Event on the Service. Call it on every reconcile: the loop drops repeats.
    pub fn warn(&self, service: &Service, reason: &'static str, message: String) {
        self.send(Report::Warn { uid: service.uid.clone(), reason, message });
    }

    /// Queues the Service again within `after`, whatever the answer. That reconcile has no Events
    /// unless it changes something, and any earlier one takes its place.
    pub fn requeue(&self, service: &Service, after: Duration) {
        self.send(Report::Requeue { uid: service.uid.clone(), after });
    }

    /// Has [`Reconciler::sync_pools`](crate::Reconciler::sync_pools) run after this batch, even if
    /// the batch announces no change. Call it whenever a Service is left waiting for that work.
    pub fn request_pool_sync(&self) {
        self.send(Report::SyncPools);
    }

    /// Gives the result for a Service of this batch. A Service without one counts as failed.
    pub fn answer(&self, service: &Service, outcome: Outcome) {
        self.send(Report::Answer { uid: service.uid.clone(), outcome });
    }

    fn send(&self, report: Report) {
        (self.sink)(ReporterMessage::Report(report));
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Report {
    Changing(Change),
    Annotate { uid: String, key: String, value: Option<String> },
    Warn { uid: String, reason: &'static str, message: String },
    Requeue { uid: String, after: Duration },
    SyncPools,
    Answer { uid: String, outcome: Outcome },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// The cloud matches the Service, and this is its status.
    Ready(Vec<Ingress>),
    /// Nothing of the Service is left in the cloud, so its finalizer may go.
    Removed,
    /// The cloud is busy. No failure, unless it goes on for minutes with no change written.
    Waiting { on: String, after: Duration },
    /// The status stays as it was. The message goes into an Event, for the Service's owner.
    Failed { message: String, retry: Retry },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Retry {
    /// 5 s, doubling to 300 s.
    Backoff,
    After(Duration),
    /// Only after a change of the Service, the nodes or the settings, or at the next resync.
    WhenTriggered,
}
