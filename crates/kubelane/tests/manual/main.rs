//! The manual against the code and the tree.
//!
//! The proxy's flags and metrics are checked in its own crate, where their tables are.
#![cfg(target_os = "linux")]

mod annotations;
mod examples;
mod flags;
mod links;
mod metrics;
mod page;
mod tree;

use std::collections::BTreeSet;

/// Fails with what each side has that the other lacks.
#[track_caller]
fn assert_same(manual: &BTreeSet<String>, code: &BTreeSet<String>) {
    let [stale, missing] = [manual - code, code - manual];
    assert!(!code.is_empty(), "nothing was found in the code");
    assert!(manual == code, "only in the manual: {stale:#?}\nonly in the code: {missing:#?}");
}

#[track_caller]
fn assert_none(faults: &[String]) {
    assert!(faults.is_empty(), "\n{}", faults.join("\n"));
}
