//! Findings that hold on every node: about the Service itself and its load balancer.

use kubelane_model::Service;
use kubelane_source::{EXCLUDING_LABELS, Flaw};

use super::steering::load_balancer_findings;
use crate::{
    facts::{ServiceFacts, text},
    report::{Code, Finding, Severity::*},
};

pub fn service_findings(
    facts: &ServiceFacts,
    converted: &Result<Option<Service>, Flaw>,
    skipped: &[Flaw],
) -> Vec<Finding> {
    let invalid = |severity, flaw: &Flaw, effect| {
        Code::INVALID.finding(severity, &format!("{flaw}, so {effect}."), "Correct the field.")
    };
    let mut found = match converted {
        Ok(Some(service)) if service.ports.is_empty() && service.port_ranges.is_empty() => {
            let message = "It has no ports, so nothing is served.";
            vec![Code::INVALID.finding(Error, message, "Add one to spec.ports.")]
        }
        Ok(Some(service)) if !service.failover => vec![failover_off(facts)],
        Ok(Some(_)) => Vec::new(),
        Ok(None) => unserved(facts),
        Err(flaw) => vec![invalid(Error, flaw, "a proxy that starts now leaves the Service out")],
    };
    if let Ok(Some(service)) = converted {
        found.extend(load_balancer_findings(facts, service));
    }
    found.extend(skipped.iter().map(|flaw| invalid(Warning, flaw, "that value is skipped")));
    if let Some(finding) = deleting(facts).or_else(|| load_balancer(facts)) {
        found.push(finding.command(facts.kubectl(&["describe", "service", facts.name.name()])));
    }
    found
}

fn failover_off(facts: &ServiceFacts) -> Finding {
    const KEY: &str = "service.kubelane.io/failover";
    let message = format!(
        "The annotation {KEY} is false, so connections to a dead backend hang until Kubernetes \
         notices."
    );
    let command = facts.kubectl(&["annotate", "service", facts.name.name(), &format!("{KEY}-")]);
    let fix = "Unless that is meant, remove the annotation.";
    Code::FAILOVER_OFF.finding(Note, &message, fix).command(command)
}

fn unserved(facts: &ServiceFacts) -> Vec<Finding> {
    let (service, name) = (&facts.service, facts.name.name());
    if service.spec.r#type == "ExternalName" {
        let alias = text(&service.spec.external_name);
        let message = format!("DNS answers with an alias for {alias}, and no proxy takes part.");
        let fix = "Look for any fault at that name.";
        return vec![Code::EXTERNAL_NAME.finding(Note, &message, fix)];
    }
    if facts.is_headless() {
        return headless(facts);
    }
    let label = EXCLUDING_LABELS.iter().find_map(|key| Some((key, service.metadata.label(key)?)));
    let Some((key, value)) = label else {
        let message = "It has no cluster IP, so it is not served.";
        let fix = "Give it a spec.clusterIP, as an API server would.";
        return vec![Code::INVALID.finding(Error, message, fix)];
    };
    let message = format!("It has the label {key}={value}, so Kubelane leaves it alone.");
    let fix = "Unless another proxy serves it, remove the label.";
    let command = facts.kubectl(&["label", "service", name, &format!("{key}-")]);
    vec![Code::OTHER_PROXY.finding(Warning, &message, fix).command(command)]
}

fn headless(facts: &ServiceFacts) -> Vec<Finding> {
    let note = Code::HEADLESS.finding(
        Note,
        "clusterIP is None, so no proxy takes part: DNS answers with the pods' own addresses.",
        "Connect to the pods' own port (targetPort). For one balanced address, create the Service \
         anew without clusterIP: None.",
    );
    if facts.endpoints_are_unknown || facts.endpoints().any(|endpoint| endpoint.is_ready) {
        return vec![note];
    }
    let (fix, command) = match &*facts.selector() {
        "" => ("Give it a selector, or list its endpoints in an EndpointSlice.", None),
        selector => (
            "Check that the selector matches pods, and that they are ready.",
            Some(facts.kubectl(&["get", "pods", "-l", selector])),
        ),
    };
    let message = "No endpoint is ready, so the name does not resolve.";
    vec![Code::NO_READY_ENDPOINTS.finding(Error, message, fix).command(command), note]
}

fn deleting(facts: &ServiceFacts) -> Option<Finding> {
    facts.service.metadata.deletion_timestamp.as_ref()?;
    let finalizers = facts.service.metadata.finalizers.join(", ");
    let warning = last_warning(facts).unwrap_or_default();
    let message = format!("It is being deleted, and waits for {finalizers}.{warning}");
    let fix = "If that lasts, see why the finalizer's controller does not finish.";
    Some(Code::DELETING.finding(Warning, &message, fix))
}

fn load_balancer(facts: &ServiceFacts) -> Option<Finding> {
    if !facts.is_load_balancer() {
        return None;
    }
    let warning = last_warning(facts);
    let retry = "Fix what the warning names; the controller tries again by itself.";
    if !facts.service.status.load_balancer.ingress.is_empty() {
        let message = format!("The load balancer may not match the Service.{}", warning?);
        // A cause that ends with no write to the cloud gets no Event of its own.
        let fix = format!("{retry} The Event can stay for an hour after its cause has ended.");
        return Some(Code::LOAD_BALANCER_WARNING.finding(Warning, &message, &fix));
    }
    let flag = match &facts.service.spec.load_balancer_class {
        Some(class) => format!("--load-balancer-class {class}"),
        None => "--default-class".into(),
    };
    let run = format!(
        "Check that a load balancer controller runs for it. On OpenStack or Azure that can be \
         kubelane controller, with --cloud-provider and {flag}. A cluster with no cloud needs one \
         such as MetalLB or kube-vip."
    );
    let (detail, fix) = match (warning, facts.events.as_deref()) {
        (Some(warning), _) => (warning, retry),
        (None, Some([])) => (" No controller has reported on it lately.".into(), run.as_str()),
        (None, Some([.., last])) => (
            format!(" There is no warning; the last Event is {}: {}", last.reason, last.message),
            "Wait: a cloud can take minutes. If it lasts, read the controller's log.",
        ),
        (None, None) => (String::new(), run.as_str()),
    };
    let message = format!("The load balancer has no address yet.{detail}");
    Some(Code::PENDING_LOAD_BALANCER.finding(Error, &message, fix))
}

/// A sentence that quotes the newest Warning Event since the last success.
fn last_warning(facts: &ServiceFacts) -> Option<String> {
    let newest_first = facts.events.iter().flatten().rev();
    let mut recent = newest_first.take_while(|event| !SUCCESSES.contains(&&*event.reason));
    let warning = recent.find(|event| event.r#type == "Warning")?;
    Some(format!(" Its last warning is {}: {}", warning.reason, warning.message.trim()))
}

/// The Event reasons by which cloud-controller-manager and we, MetalLB and AWS's controller
/// report success.
const SUCCESSES: [&str; 3] = ["EnsuredLoadBalancer", "IPAllocated", "SuccessfullyReconciled"];
