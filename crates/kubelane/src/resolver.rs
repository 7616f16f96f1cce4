//! Keeps a static binary's name lookups inside it.
//!
//! glibc would load the modules that the host's nsswitch.conf names. Those belong to the host's
//! glibc, not to the one that was linked in, and can crash it.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int};

/// Call it before any thread starts.
pub fn use_files_and_dns() {
    // SAFETY: both strings end in NUL and live for ever, and no lookup can be under way.
    unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
}

unsafe extern "C" {
    fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
}
