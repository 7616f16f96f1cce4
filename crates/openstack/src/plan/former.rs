//! The balancers that a Service has moved from.

use super::{Plan, ensure::Planner, reason, remove};
use crate::{failure::Failure, resources::State};

impl Planner<'_> {
    /// Comes last, once the new balancer serves. Only a move that this plan makes is tidied up:
    /// what an earlier one left may since have been put to use.
    pub fn leave_former(&self, plan: &mut Plan) -> Result<(), Failure> {
        let scope = self.scope;
        let moving = !self.is_owner() && self.tree.is_some_and(|tree| !scope.publishes(tree));
        for tree in &self.observed.former {
            let state = tree.balancer.provisioning_status;
            if moving && scope.publishes(tree) && state != State::Error {
                remove::withdraw(plan, scope, tree)?;
            } else if !state.is_pending() {
                let cure = match scope.is_doubtful(tree) {
                    true => "remove it by hand",
                    false => "that goes when the Service does, or remove it by hand",
                };
                let message = format!(
                    "load balancer {} still holds what it had for this Service, but is not kept up to date, not even with the source ranges; {cure}",
                    tree.balancer.id
                );
                plan.warn(reason::LEFTOVER, message);
            }
        }
        Ok(())
    }
}
