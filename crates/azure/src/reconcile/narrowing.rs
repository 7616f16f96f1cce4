//! The last part of a batch: holds the Services that failed or wait to their source ranges.

use std::sync::Arc;

use kubelane_controller::{Reporter, Service};
use kubelane_rest::Error;

use crate::{plan::security, scope::Scope, step::Step};

#[derive(Default)]
pub struct Narrowing {
    pub services: Vec<Arc<Service>>,
    /// Azure has refused them together, and one Service's sources must not keep others open.
    one_by_one: bool,
}

impl Narrowing {
    pub fn step(&mut self, scope: &Scope) -> Option<Step> {
        while !self.services.is_empty() {
            let start = if self.one_by_one { self.services.len() - 1 } else { 0 };
            if let step @ Some(_) = security::narrow(scope, &self.services[start..]) {
                return step;
            }
            if !scope.unread().is_empty() {
                break;
            }
            self.services.truncate(start);
        }
        None
    }

    pub fn refused(&mut self, step: &Step, error: &Error, reporter: &Reporter) {
        let is_cause = |service: &Arc<Service>| step.causes.contains_key(&service.uid);
        if step.causes.len() > 1 {
            self.services.retain(is_cause);
            self.one_by_one = true;
        } else if let Some(index) = self.services.iter().position(is_cause) {
            let service = self.services.remove(index);
            let text = format!("the security group still admits the former sources: {error}");
            reporter.warn(&service, "SourceRangesNotEnforced", text);
        }
    }
}
